//! The back ends that there are, and the choice among them for a job.
//!
//! A job gets the back ends that it names. If it names none, it gets the best built-in kernels, unless
//! a plugin is measured to be clearly faster.

mod loaded;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use einstream_tensor::{Allocation, DType, Error, Result};

use crate::product_cost::{ProductCost, ProductKind};
use crate::warnings::{warn_of_replacement, warn_once};
use crate::{Backend, Resources, Scheduler, Team, Unavailable, cpu};
pub use loaded::{Entry, register};

/// How many times as fast as the built-in kernels a plugin must be to be chosen unasked.
const REQUIRED_SPEEDUP: f64 = 1.2;

/// Back ends are compared on a product of square matrices with this side.
const COMPARED_SIDE: f64 = 2048.0;

/// Back ends are measured in a workspace of at least this, however small the budget is.
const MIN_MEASURING_BYTES: usize = 1 << 20;

/// A larger workspace for measuring would only take longer to map.
const MAX_MEASURING_BYTES: usize = 512 << 20;

/// What a job's back ends are chosen for.
pub struct Choice<'a> {
    /// A name, or several with commas between; or `None` for the best.
    pub names: Option<&'a str>,
    /// The type of the job's arithmetic.
    pub dtype: DType,
    /// Its compute threads.
    pub threads: usize,
    /// The part of the job's budget that measuring may take. It is freed before the job runs.
    pub spare_bytes: usize,
    /// Whether shares follow the devices' speeds during a run.
    pub rebalance: bool,
}

/// The built-in back ends, and the plugins that were registered or are in some folders.
pub struct Registry<'a> {
    /// The folders, which must be absolute.
    pub folders: &'a [PathBuf],
}

impl Registry<'_> {
    /// Every back end, whether it works or not: the built-in ones first, from the fastest.
    pub fn entries(&self) -> Vec<Entry> {
        let built_in = cpu::all().iter().map(|cpu| Entry::built_in(cpu));
        built_in.chain(self.plugins()).collect()
    }

    /// The back ends that can take work. Each plugin's device is started only when its turn comes.
    pub fn available(&self) -> impl Iterator<Item = &'static dyn Backend> + use<> {
        self.entries().into_iter().filter_map(ready_or_warn)
    }

    /// The back end called `name`. A faulty one gives way to the processor, with a warning.
    pub fn named(&self, name: &str) -> Result<(&'static dyn Backend, Option<String>)> {
        if let Some(cpu) = cpu::all().iter().find(|cpu| cpu.name().eq_ignore_ascii_case(name)) {
            return Ok((cpu, None));
        }
        let namesakes =
            self.plugins().into_iter().filter(|entry| entry.name.eq_ignore_ascii_case(name));
        // A file that loaded comes before one that only has the name.
        let entry = namesakes.min_by_key(|entry| entry.backend.is_err());
        let why = match entry.as_ref().map(Entry::ready) {
            Some(Ok(backend)) => return Ok((backend, None)),
            Some(Err(Unavailable::Faulty(why))) => {
                let warning = warn_of_replacement(&name.to_ascii_lowercase(), &why);
                return Ok((cpu::best(), Some(warning)));
            }
            Some(Err(Unavailable::Absent(why))) => {
                format!("the back end '{name}' is not available: {why}")
            }
            None => format!("there is no back end '{name}' on this machine"),
        };
        let names: Vec<_> = self.available().map(|backend| backend.name()).collect();
        Err(Error::request(format!("{why}; choose one of {}", names.join(", "))))
    }

    /// The scheduler for a job.
    pub fn select(&self, choice: &Choice<'_>) -> Result<Scheduler> {
        let mut members: Vec<&'static dyn Backend> = Vec::new();
        let mut fallbacks = Vec::new();
        if let Some(names) = choice.names {
            for name in names.split(',') {
                let (backend, fallback) = self.named(name.trim())?;
                fallbacks.extend(fallback);
                if members.iter().all(|member| member.name() != backend.name()) {
                    members.push(backend);
                }
            }
        } else {
            members.push(self.fastest(choice)?);
        }
        let scheduler = Scheduler::new(members, fallbacks, choice.rebalance);
        if log::log_enabled!(log::Level::Info) {
            log_if_changed(scheduler.name(), choice);
        }
        Ok(scheduler)
    }

    /// The registered plugins, and then those in the folders. Each file comes once, at its last place.
    fn plugins(&self) -> Vec<Entry> {
        let mut entries = loaded::registered();
        for path in self.folders.iter().flat_map(|folder| plugin_files(folder)) {
            let entry = loaded::load(&path.canonicalize().unwrap_or_else(|_| path.clone()));
            if let Err(why) = &entry.backend {
                warn_once(&format!("skipped the plugin {}: {why}", path.display()));
            }
            entries.retain(|known| known.path != entry.path);
            entries.push(entry);
        }
        entries
    }

    /// The fastest back end on a large product, by the measured costs.
    fn fastest(&self, choice: &Choice<'_>) -> Result<&'static dyn Backend> {
        let ready = self.plugins().into_iter().filter_map(ready_or_warn);
        let plugins: Vec<_> =
            ready.filter(|plugin| plugin.capabilities().dtypes.contains(&choice.dtype)).collect();
        if plugins.is_empty() {
            return Ok(cpu::best());
        }

        let workspace_bytes = choice.spare_bytes.clamp(MIN_MEASURING_BYTES, MAX_MEASURING_BYTES);
        let workspace = &mut Allocation::new(workspace_bytes)?;
        let team = &mut Team::default();
        let mut resources =
            Resources { team, threads: choice.threads, workspace, watch: &|_| true };
        let mut seconds_on = |backend: &dyn Backend| {
            let kind = ProductKind { dtype: choice.dtype, rung: None };
            let cost = ProductCost::of(backend, kind, resources.reborrow());
            cost.seconds(COMPARED_SIDE.powi(3), 3.0 * COMPARED_SIDE.powi(2))
        };
        let mut fastest: &'static dyn Backend = cpu::best();
        let mut seconds_to_beat = seconds_on(fastest) / REQUIRED_SPEEDUP;
        for plugin in plugins {
            let seconds = seconds_on(plugin);
            if seconds < seconds_to_beat {
                fastest = plugin;
                seconds_to_beat = seconds;
            }
        }
        Ok(fastest)
    }
}

/// The files in `folder` that are named as plugins are, in the order of their names.
fn plugin_files(folder: &Path) -> BTreeSet<PathBuf> {
    let listing = match folder.read_dir() {
        Ok(listing) => listing,
        Err(cause) => {
            warn_once(&format!("cannot look for plugins in {}: {cause}", folder.display()));
            return BTreeSet::new();
        }
    };
    let paths = listing.filter_map(|file| Some(file.ok()?.path()));
    paths.filter(|path| loaded::name_in(path).is_some() && path.is_file()).collect()
}

/// The entry's back end, if it can take work. A faulty one is worth a warning; an absent device is not.
fn ready_or_warn(entry: Entry) -> Option<&'static dyn Backend> {
    match entry.ready() {
        Ok(backend) => Some(backend),
        Err(Unavailable::Faulty(why)) => {
            warn_of_replacement(&entry.name, &why);
            None
        }
        Err(Unavailable::Absent(_)) => None,
    }
}

/// Logs which back ends a job uses, unless the last job used the same.
fn log_if_changed(names: String, choice: &Choice<'_>) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    // Only tried, since a fork may have copied it locked.
    if let Ok(mut last) = LAST.try_lock()
        && *last != names
    {
        let reason = if choice.names.is_some() { "as asked" } else { "the fastest here" };
        log::info!("using the back end {names}, {reason}");
        *last = names;
    }
}
