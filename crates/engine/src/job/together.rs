//! Several results that are computed together, so that they share their reads and their common work.
//!
//! A plan streams one result, and holds its *side results* in memory. So the results are sorted out:
//!
//! | Result | Becomes |
//! |---|---|
//! | The largest file; without files, the largest of all | The result of the first job |
//! | Any other in memory | A side result of that job |
//! | A small file | A side result too, which a second job then writes |
//! | A large file | A job of its own |
//!
//! With a tolerance each result has a check of its own, and with shards a cut of its own. Each is then a job.

use einstream_store::{Destination, Location, followed};
use einstream_tensor::{
    Allocation, Error, ErrorKind, Layout, OptionName, Result, ViewMut, checked_bytes, format_size,
    message,
};

use super::{Job, PlannedJob, check_no_overlap, check_shape};
use crate::contraction::Contraction;
use crate::report::Report;
use crate::session::{Monitor, Session};
use crate::shard::ShardNumber;
use crate::tensor::Tensor;

/// Results that are held in memory on their way to a file take at most the budget divided by this.
const STAGING_DIVISOR: usize = 4;

/// Where a result goes.
pub enum Place<'a> {
    /// Memory in which no operand lies.
    Memory(ViewMut<'a>),
    /// A file.
    File(Location),
}

/// Computing several results.
pub struct Together<'a> {
    /// The options.
    pub session: Session,
    /// Who hears of each job's run.
    pub monitor: Monitor<'a>,
    /// The part of the budget that the results in memory have taken; see [`Self::reserve`].
    pub reserved_bytes: usize,
    /// The part of each result to compute.
    pub shard: Option<ShardNumber>,
}

/// Runs one of the jobs.
type Runner<'r> = &'r mut dyn FnMut(&mut PlannedJob<'_>) -> Result<Report>;

impl Together<'_> {
    /// Results that are computed under `session`, with nobody listening.
    pub fn new(session: Session) -> Self {
        Self { session, monitor: Monitor::default(), reserved_bytes: 0, shard: None }
    }

    /// Sets part of the budget aside for `result`, which the caller then allocates in the layout returned.
    pub fn reserve(&mut self, result: &Tensor<'_>) -> Result<Layout> {
        self.reserved_bytes =
            self.reserved_bytes.saturating_add(checked_bytes(result.dtype(), result.shape())?);
        if self.reserved_bytes > self.session.budget_bytes() {
            let size = format_size(self.reserved_bytes as f64);
            let budget = format_size(self.session.budget_bytes() as f64);
            let refusal = message!(
                "the results take {size} or more, too much for a memory budget of {budget}; ",
                "write the large ones to files with ",
                OptionName::Output,
                ", or raise ",
                OptionName::Memory
            );
            return Err(Error::of_kind(ErrorKind::Memory, refusal));
        }
        let order = self.session.options().order.axes(result.shape().len());
        Ok(Layout::dense(result.dtype(), result.shape(), &order))
    }

    /// Computes each of `results` into its file, or into new memory if it has none in `places`.
    pub fn compute(
        mut self,
        results: &[Tensor<'_>],
        places: &[Option<Location>],
    ) -> Result<(Vec<Tensor<'static>>, Report)> {
        if places.len() != results.len() {
            return Err(Error::request(format!(
                "{} results need as many places, not {}",
                results.len(),
                places.len()
            )));
        }
        let mut memory = Vec::new();
        for (result, _) in results.iter().zip(places).filter(|(_, place)| place.is_none()) {
            memory.push((self.reserve(result)?, Allocation::new(bytes_of(result))?));
        }
        let mut views =
            memory.iter_mut().map(|(layout, bytes)| ViewMut { bytes, layout: layout.clone() });
        let place = |place: &Option<Location>| match place {
            Some(location) => Place::File(location.clone()),
            None => Place::Memory(views.next().expect("it has memory")),
        };
        let placed = results.iter().cloned().zip(places.iter().map(place)).collect();
        let report = self.run(placed, &mut |planned| planned.execute())?;
        let mut in_memory =
            memory.into_iter().map(|(layout, bytes)| Tensor::from_bytes(bytes, layout));
        let tensor = |place: &Option<Location>| {
            place.as_ref().map_or_else(|| in_memory.next().expect("it has memory"), Tensor::open)
        };
        Ok((places.iter().map(tensor).collect::<Result<_>>()?, report))
    }

    /// Computes `results`, each into its place. Returns what all the jobs have cost.
    pub fn run(
        &mut self,
        results: Vec<(Tensor<'_>, Place<'_>)>,
        runner: Runner<'_>,
    ) -> Result<Report> {
        let mut in_memory = Vec::new();
        let mut files = Vec::new();
        for (tensor, place) in results {
            match place {
                Place::Memory(view) => {
                    check_shape(&tensor, &view.layout.shape)?;
                    check_no_overlap(&view.layout)?;
                    in_memory.push((tensor.refreshed()?.astype(view.layout.dtype), view));
                }
                Place::File(location) => files.push((tensor.refreshed()?, location)),
            }
        }
        in_memory.retain(|(tensor, _)| !tensor.shape().contains(&0));
        in_memory.sort_by_key(|(tensor, _)| bytes_of(tensor));
        files.sort_by_key(|(tensor, _)| std::cmp::Reverse(bytes_of(tensor)));
        self.check_files(&files, !in_memory.is_empty())?;

        let mut total = Report::new();
        let is_shared = self.session.options().tolerance().is_none() && self.shard.is_none();
        let mut files = &files[..];
        if is_shared && files.first().is_some_and(|(tensor, _)| bytes_of(tensor) > 0) {
            files = self.run_with_first_file(files, &mut in_memory, runner, &mut total)?;
        }
        while let Some((tensor, view)) = in_memory.pop() {
            let sides = if is_shared { std::mem::take(&mut in_memory) } else { Vec::new() };
            self.run_job(&tensor, Place::Memory(view), sides, runner, &mut total)?;
        }
        for (tensor, location) in files {
            self.run_job(tensor, Place::File(location.clone()), Vec::new(), runner, &mut total)?;
        }
        Ok(total)
    }

    /// Finds out now, and not after a long run, what would keep a file from being written.
    fn check_files(&self, files: &[(Tensor<'_>, Location)], has_memory: bool) -> Result<()> {
        let options = self.session.options();
        if files.is_empty() {
            options.check_suits_memory()?;
        }
        if has_memory && self.shard.is_some() {
            return Err(Error::request("a shard needs a file for each result"));
        }
        let is_same_file = |a: &Location, b: &Location| followed(a.path()) == followed(b.path());
        let name =
            |location: &Location| location.name().map(|name| name.trim_matches('/').to_owned());
        for (number, (tensor, location)) in files.iter().enumerate() {
            let mut storage = options.write_options();
            storage.overwrite |= options.resume || self.shard.is_some();
            let destination = Destination::new(location, tensor.dtype(), tensor.shape(), &storage)?;
            let location = destination.location();
            let is_it = |other: &Location| {
                is_same_file(other, location)
                    && (name(other) == name(location) || other.name().is_none())
            };
            if files[..number].iter().any(|(_, earlier)| is_it(earlier)) {
                return Err(Error::request(format!(
                    "two results go to {location}; give each a place of its own"
                )));
            }
            for (other, _) in &files[number + 1..] {
                let computation = other.computation();
                let mut inputs = computation.leaves().filter_map(|array| array.file());
                if inputs.any(|file| {
                    is_it(&file.absolute)
                        || (file.is_indirect && is_same_file(&file.absolute, location))
                }) {
                    return Err(Error::request(format!(
                        "one result replaces {location}, which another reads; write it to another place"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Computes the first of `files`, with the small ones and all that are `in_memory` as side results.
    /// Returns the files that are left, and leaves `in_memory` what is left of that.
    fn run_with_first_file<'f, 't>(
        &mut self,
        files: &'f [(Tensor<'t>, Location)],
        in_memory: &mut Vec<(Tensor<'t>, ViewMut<'_>)>,
        runner: Runner<'_>,
        total: &mut Report,
    ) -> Result<&'f [(Tensor<'t>, Location)]> {
        let ((first, location), mut left) = files.split_first().expect("there is a file");
        let reserved_before = self.reserved_bytes;
        // A later run could not tell that a copy of some memory is this job's result.
        let mut room_bytes = if self.session.options().resume {
            0
        } else {
            self.session.budget_bytes().saturating_sub(reserved_before) / STAGING_DIVISOR
        };
        let mut staged = Vec::new();
        while let Some(((tensor, location), larger)) = left.split_last()
            && (1..=room_bytes).contains(&bytes_of(tensor))
            // Only a tensor's own job knows the names of its axes.
            && tensor.dimensions().iter().all(Option::is_none)
        {
            room_bytes -= bytes_of(tensor);
            staged.push((
                tensor,
                location,
                self.reserve(tensor)?,
                Allocation::new(bytes_of(tensor))?,
            ));
            left = larger;
        }

        let mut sides: Vec<_> =
            in_memory.iter_mut().map(|(tensor, view)| (tensor.clone(), view.reborrow())).collect();
        for (tensor, _, layout, bytes) in &mut staged {
            sides.push(((*tensor).clone(), ViewMut { bytes, layout: layout.clone() }));
        }
        if self.run_job(first, Place::File(location.clone()), sides, runner, total)? {
            in_memory.clear();
        }
        for (_, location, layout, bytes) in staged {
            self.run_job(
                &Tensor::from_bytes(bytes, layout)?,
                Place::File(location.clone()),
                Vec::new(),
                runner,
                total,
            )?;
        }
        self.reserved_bytes = reserved_before;
        Ok(left)
    }

    /// Runs one job, and adds its costs to `total`. Returns whether it has computed its `sides`, which it
    /// does not if an earlier run has finished its file.
    fn run_job(
        &mut self,
        result: &Tensor<'_>,
        place: Place<'_>,
        sides: Vec<(Tensor<'_>, ViewMut<'_>)>,
        runner: Runner<'_>,
        total: &mut Report,
    ) -> Result<bool> {
        let (side_results, side_outputs): (Vec<_>, _) = sides.into_iter().unzip();
        let side_results = side_results.iter().map(Tensor::refreshed).collect::<Result<_>>()?;
        let mut monitor = Monitor { side_outputs, ..Monitor::default() };
        if let Some(progress) = &mut self.monitor.progress {
            monitor.progress = Some(Box::new(progress));
        }
        let job = Job {
            monitor,
            side_results,
            reserved_bytes: self.reserved_bytes,
            ..Job::new(Contraction::of(result), self.session.clone())
        };
        let mut planned = match place {
            Place::Memory(view) => job.plan_into(view)?,
            Place::File(location) => job.plan_to(&location, self.shard)?,
        };
        total.absorb(runner(&mut planned)?);
        Ok(!planned.is_finished())
    }
}

fn bytes_of(tensor: &Tensor<'_>) -> usize {
    checked_bytes(tensor.dtype(), tensor.shape()).unwrap_or(usize::MAX)
}
