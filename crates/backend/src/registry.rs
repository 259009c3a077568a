//! The back ends that there are, and the choice among them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Block, DType, Error, Result};

use crate::plugin::Plugin;
use crate::rates::Rates;
use crate::{Backend, Resources, Scheduler, Team, Unavailable, cpu};

/// How much faster than the built-in kernels a plugin must be to be chosen unasked.
const MARGIN: f64 = 1.2;

/// The product on which back ends are compared has this side.
const COMPARED_SIDE: f64 = 2048.0;

/// A plugin's file, and the back end in it or why there is none.
#[derive(Clone)]
pub struct Entry {
    /// The file, unless it is built in.
    pub path: Option<PathBuf>,
    /// The back end's name, or what the file's suggests.
    pub name: String,
    /// The back end.
    pub backend: std::result::Result<&'static dyn Backend, String>,
    is_registered: bool,
}

/// Every plugin that this process has tried to load. None is ever unloaded.
static LOADED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Logs `message` as a warning, unless this process has done so before.
pub fn warn_once(message: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if locked(&GIVEN).insert(message.into()) {
        log::warn!("{message}");
    }
}

/// The part of a plugin's file name that stands for its own.
fn name_in(path: &Path) -> Option<&str> {
    let stem = path.file_stem()?.to_str()?;
    let is_library = path.extension()? == std::env::consts::DLL_EXTENSION;
    stem.strip_prefix("lib").unwrap_or(stem).strip_prefix("einstream_").filter(|_| is_library)
}

/// Loads the plugin at the absolute `path`, unless that has been tried.
fn load(path: &Path, registers: bool) -> Entry {
    let mut loaded = locked(&LOADED);
    if let Some(entry) = loaded.iter_mut().find(|entry| entry.path.as_deref() == Some(path)) {
        entry.is_registered |= registers && entry.backend.is_ok();
        return entry.clone();
    }
    let backend = Plugin::load(path).and_then(|plugin| {
        let others = loaded.iter().filter(|entry| entry.backend.is_ok()).map(|entry| &*entry.name);
        if others.chain(cpu::all().iter().map(Backend::name)).any(|name| name == plugin.name()) {
            return Err(format!("there is a back end '{}' already", plugin.name()));
        }
        Ok(&*Box::leak(Box::new(plugin)) as &dyn Backend)
    });
    let name =
        backend.as_ref().map_or(name_in(path).unwrap_or_default(), |backend| backend.name()).into();
    let entry = Entry {
        path: Some(path.into()),
        name,
        is_registered: registers && backend.is_ok(),
        backend,
    };
    loaded.push(entry.clone());
    entry
}

/// Adds the plugin in the file at `path` to this process's back ends. Returns its name.
pub fn register(path: &Path) -> Result<String> {
    let refuse =
        |why: String| Error::input(format!("cannot load the plugin {}: {why}", path.display()));
    let entry = load(&path.canonicalize().map_err(|cause| refuse(cause.to_string()))?, true);
    entry.backend.map(|_| entry.name).map_err(refuse)
}

/// What a job's back ends are chosen for.
pub struct Choice<'a> {
    /// A name, or several with commas between; or `None` for the best.
    pub names: Option<&'a str>,
    /// The type of the job's arithmetic.
    pub dtype: DType,
    /// Its compute threads.
    pub threads: usize,
    /// Memory that measuring may take for a while.
    pub spare_bytes: usize,
    /// Whether shares follow the devices' speeds during a run.
    pub rebalance: bool,
}

/// The built-in back ends, and the plugins that were registered or are in some folders.
pub struct Registry<'a> {
    /// The folders, which must be absolute.
    pub folders: &'a [PathBuf],
}

impl Entry {
    /// The back end, if it can take work, or else why not.
    pub fn ready(&self) -> std::result::Result<&'static dyn Backend, Unavailable> {
        let backend = self.backend.clone().map_err(Unavailable::Absent)?;
        backend.availability().map(|()| backend)
    }
}

fn without(name: &str, why: &str) -> String {
    format!("the back end {name} {why}; {} takes its place", cpu::best().name())
}

impl Registry<'_> {
    fn plugins(&self) -> Vec<Entry> {
        let mut entries: Vec<Entry> =
            locked(&LOADED).iter().filter(|entry| entry.is_registered).cloned().collect();
        for folder in self.folders {
            let listing = folder.read_dir().inspect_err(|cause| {
                warn_once(&format!("cannot look for plugins in {}: {cause}", folder.display()));
            });
            let paths: BTreeSet<PathBuf> =
                listing.into_iter().flatten().flatten().map(|file| file.path()).collect();
            for path in paths.iter().filter(|path| name_in(path).is_some() && path.is_file()) {
                let entry = load(&path.canonicalize().unwrap_or(path.clone()), false);
                if let Err(why) = &entry.backend {
                    warn_once(&format!("skipped the plugin {}: {why}", path.display()));
                }
                entries.retain(|known| known.path != entry.path);
                entries.push(entry);
            }
        }
        entries
    }

    /// Every back end, whether it works or not: the built-in ones first, from the fastest.
    pub fn entries(&self) -> Vec<Entry> {
        let built_in = cpu::all().iter().map(|cpu| Entry {
            path: None,
            name: cpu.name().into(),
            backend: Ok(cpu),
            is_registered: false,
        });
        built_in.chain(self.plugins()).collect()
    }

    /// Those of `entries` that can take work.
    fn ready(entries: Vec<Entry>) -> impl Iterator<Item = &'static dyn Backend> + use<> {
        entries.into_iter().filter_map(|entry| {
            let warn = |why: &Unavailable| {
                if let Unavailable::Faulty(why) = why {
                    warn_once(&without(&entry.name, why));
                }
            };
            entry.ready().inspect_err(warn).ok()
        })
    }

    /// The back ends that can take work.
    pub fn available(&self) -> impl Iterator<Item = &'static dyn Backend> + use<> {
        Self::ready(self.entries())
    }

    /// The back end called `name`. A faulty one gives way to the processor, with the reason.
    pub fn named(&self, name: &str) -> Result<(&'static dyn Backend, Option<String>)> {
        if let Some(cpu) = cpu::all().iter().find(|cpu| cpu.name().eq_ignore_ascii_case(name)) {
            return Ok((cpu, None));
        }
        let matches =
            self.plugins().into_iter().filter(|entry| entry.name.eq_ignore_ascii_case(name));
        let why =
            match matches.min_by_key(|entry| entry.backend.is_err()).map(|entry| entry.ready()) {
                Some(Ok(backend)) => return Ok((backend, None)),
                Some(Err(Unavailable::Faulty(why))) => {
                    let warning = without(&name.to_ascii_lowercase(), &why);
                    warn_once(&warning);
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

    /// The fastest back end on a large product, by the stored rates.
    fn best(&self, choice: &Choice<'_>) -> Result<&'static dyn Backend> {
        let has_type =
            |backend: &&dyn Backend| backend.capabilities().dtypes.contains(&choice.dtype);
        let plugins: Vec<_> = Self::ready(self.plugins()).filter(has_type).collect();
        if plugins.is_empty() {
            return Ok(cpu::best());
        }
        let (workspace, team) =
            (&mut Block::new(choice.spare_bytes.clamp(1 << 20, 512 << 20))?, &mut Team::default());
        let mut seconds = |backend: &dyn Backend| {
            let resources =
                Resources { team, threads: choice.threads, workspace, watch: &|_| true };
            let rates = Rates::of(backend, (choice.dtype, None), resources);
            rates.seconds(COMPARED_SIDE.powi(3), 3.0 * COMPARED_SIDE.powi(2))
        };
        let own = (seconds(cpu::best()) / MARGIN, cpu::best() as &dyn Backend);
        let others = plugins.into_iter().map(|plugin| (seconds(plugin), plugin));
        Ok(others.fold(own, |best, other| if other.0 < best.0 { other } else { best }).1)
    }

    /// The scheduler for a job.
    pub fn select(&self, choice: &Choice<'_>) -> Result<Scheduler> {
        let (mut members, mut fallbacks) = (Vec::<&dyn Backend>::new(), Vec::new());
        for name in choice.names.into_iter().flat_map(|names| names.split(',')) {
            let (backend, fallback) = self.named(name.trim())?;
            fallbacks.extend(fallback);
            members.extend(
                members.iter().all(|known| known.name() != backend.name()).then_some(backend),
            );
        }
        if members.is_empty() {
            members.push(self.best(choice)?);
        }
        let scheduler = Scheduler::new(members, fallbacks, choice.rebalance);
        if log::log_enabled!(log::Level::Info) {
            static LAST: Mutex<String> = Mutex::new(String::new());
            if let Some(mut last) = LAST.try_lock().ok().filter(|last| **last != scheduler.name()) {
                *last = scheduler.name();
                log::info!(
                    "using the back end {last}, {}",
                    if choice.names.is_some() { "as asked" } else { "the fastest here" }
                );
            }
        }
        Ok(scheduler)
    }
}

/// The warning for work that the processor took over from `backend`.
pub fn fell_back(backend: &dyn Backend, why: &str) -> String {
    let warning = without(backend.name(), why);
    warn_once(&warning);
    warning
}
