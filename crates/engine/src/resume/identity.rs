//! What tells a job from any other, and whether an output holds its result.
//!
//! The hashes here are stored in journals and receipts, so what goes into them must not change.

use std::path::PathBuf;

use einstream_store::{
    Dependence, Destination, Location, Origin, Receipt, Site, WriteOptions, fingerprint, folder_of,
    followed, read_to_vec, strict_stamp,
};
use einstream_tensor::{Error, OptionName, Region, Result, message};

use crate::array::{Array, InFile, function};
use crate::computation::Computation;
use crate::options::Options;
use crate::report::Report;

/// What the name of a folder begins with, whose files are copies of operands and are named for their
/// values. The Python package makes such copies for a cluster.
const STAGED_FOLDER: &str = ".einstream-staged-";

/// Functions of up to this many bytes in all are computed once more, where it matters what they hold.
const MAX_HASHED_FUNCTION_BYTES: f64 = 64e6;

/// How a run ended that put its result in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finished {
    /// It met its tolerance, or had none.
    Well,
    /// It could not show that its tolerance is met.
    MissedTolerance,
}

impl Finished {
    const ALL: [Self; 2] = [Self::Well, Self::MissedTolerance];

    pub(crate) fn of(report: &Report) -> Self {
        if report.warning.is_some() { Self::MissedTolerance } else { Self::Well }
    }
}

pub struct Identity {
    /// A hash of the graph, the inputs' places and the output's options.
    pub job: u64,
    /// By source: a number that changes when it does.
    pub inputs: Vec<u64>,
    /// Whether the receipt covers all the values. A function's are not known without computing them.
    pub is_certain: bool,
    receipt: Receipt,
}

impl Identity {
    /// Of the job that computes `result` into `destination`, which is at `site`.
    pub fn of(
        options: &Options,
        result: &Computation<'_>,
        site: &Site,
        destination: &Destination,
    ) -> Result<Self> {
        let output_name = name_of(destination.location());
        let places: Vec<_> = result.arrays.iter().map(place_of).collect();
        let WriteOptions { chunks, compression, order, drop_below, .. } = destination.options();
        let storage = (chunks, compression, order, drop_below.map(f64::to_bits));
        let tolerance = options.tolerance().map(|given| [given.rtol, given.atol].map(f64::to_bits));
        let accuracy = (options.precision, tolerance);
        let mut job = fingerprint(&(result.graph.nodes(), &places, output_name, storage, accuracy));
        if !result.graph.side_results().is_empty() {
            job = fingerprint(&(job, result.graph.side_results()));
        }
        if !destination.options().labels.is_empty() {
            job = fingerprint(&(job, format!("{:?}", destination.options().labels)));
        }
        if let Some(shard_shape) = &destination.options().shard_shape {
            job = fingerprint(&(job, shard_shape));
        }
        for array in result.arrays.iter().filter(|array| array.joined().is_some()) {
            job = fingerprint(&(job, makeup_of(array)));
        }

        let inputs: Vec<u64> = result.arrays.iter().map(stamp_of).collect();
        let mut leaves = Vec::new();
        for (array, &stamp) in result.arrays.iter().zip(&inputs) {
            match array.joined() {
                Some(_) => leaves.extend(array.leaves().map(|leaf| (leaf, stamp_of(leaf)))),
                None => leaves.push((array, stamp)),
            }
        }
        let versions = InputVersions::of(&leaves, site, output_name)?;
        let receipt = Receipt {
            job: fingerprint(&(job, versions.stamps)),
            array: output_name,
            dependence: versions.dependence,
        };
        let is_certain = !result.arrays.iter().any(Array::is_function);
        Ok(Self { job, inputs, is_certain, receipt })
    }

    /// The same with a receipt that covers the values of the functions in `result`, if they are small
    /// and the job adds to its output. Any other job can safely be done again.
    pub fn with_values(mut self, result: &Computation<'_>) -> Result<Self> {
        let functions = || result.arrays.iter().filter(|array| array.is_function());
        let bytes: f64 = functions().map(|function| function.info().bytes()).sum();
        if self.adds_to_output() && !self.is_certain && bytes <= MAX_HASHED_FUNCTION_BYTES {
            let hashes = functions().map(hash_values).collect::<Result<Vec<_>>>()?;
            self.receipt.job = fingerprint(&(self.receipt.job, hashes));
            self.is_certain = true;
        }
        Ok(self)
    }

    /// A hash of the job and all its inputs.
    pub fn hash(&self) -> u64 {
        fingerprint(&(self.job, &self.inputs))
    }

    /// Whether the job changes a file that it reads.
    pub fn reads_output(&self) -> bool {
        self.receipt.dependence != Dependence::None
    }

    /// Whether the job reads the very array that it writes.
    fn adds_to_output(&self) -> bool {
        self.receipt.dependence == Dependence::Itself
    }

    /// The receipt for a run that ended so.
    pub fn receipt(&self, finished: Finished) -> Receipt {
        match finished {
            Finished::Well => self.receipt,
            Finished::MissedTolerance => Receipt { job: !self.receipt.job, ..self.receipt },
        }
    }

    /// Takes back any receipt for this job.
    pub fn revoke_receipts(&self, site: &Site) -> Result<()> {
        Finished::ALL.into_iter().try_for_each(|finished| site.revoke(self.receipt(finished)))
    }

    /// What the output's receipt for this job says, if it has one. Unless the identity is certain, the
    /// receipt may be for other values.
    pub fn find_receipt(&self, site: &Site) -> Result<Option<Finished>> {
        let receipts = site.receipts()?;
        Ok(Finished::ALL.into_iter().find(|&finished| receipts.has(self.receipt(finished))))
    }

    /// How the job ended, if the output is known to hold its result.
    pub fn finished(&self, site: &Site) -> Result<Option<Finished>> {
        if self.is_certain { self.find_receipt(site) } else { Ok(None) }
    }

    /// An error if the job adds to `output`, and may or may not have done so already.
    pub fn check_decidable(&self, site: &Site, output: &Location) -> Result<()> {
        if !self.adds_to_output() {
            return Ok(());
        }
        let why = if site.receipts()?.is_lost() {
            "the hidden file with its receipts is gone"
        } else if !self.is_certain && self.find_receipt(site)?.is_some() {
            "one like it has, but the values of an operand that is computed on demand cannot be compared"
        } else {
            return Ok(());
        };
        Err(Error::request(message!(
            "cannot tell whether this job has been applied to {output} already: {why}; leave out ",
            OptionName::Resume,
            " to apply it"
        )))
    }
}

/// The receipt of a job on `destination` that no later one can be known to repeat.
pub fn anonymous_receipt(destination: &Destination) -> Receipt {
    let updates = destination.options().updates;
    Receipt {
        job: fingerprint(&(std::time::SystemTime::now(), std::process::id())),
        array: name_of(destination.location()),
        dependence: if updates { Dependence::Itself } else { Dependence::None },
    }
}

/// The versions of a job's inputs, in a form that the job itself does not change.
///
/// A file's stamp will not do for an input in the output's own file: writing the result changes it, and
/// the same job would not know its receipt again.
struct InputVersions {
    stamps: Vec<u64>,
    /// What the job reads of the output's file.
    dependence: Dependence,
}

impl InputVersions {
    /// Of `arrays`, each with its plain stamp, for the array `output_name` at `site`.
    fn of(arrays: &[(&Array<'_>, u64)], site: &Site, output_name: u64) -> Result<Self> {
        let mut stamps = Vec::new();
        // The inputs in the output's file, each with the stamp that the file had when it was opened.
        let mut inside: Vec<(&InFile, u64)> = Vec::new();
        let is_output = |origin: &&Origin| followed(origin.path()) == site.place();
        for &(array, stamp) in arrays {
            if let Some(file) = array.file()
                && let Some(origin) = file.origins.iter().find(is_output)
            {
                inside.push((file, origin.stamp()));
                let elsewhere = file.origins.iter().filter(|origin| !is_output(origin));
                stamps.extend(elsewhere.map(Origin::stamp));
            } else {
                stamps.push(stamp);
            }
        }
        if inside.is_empty() {
            return Ok(Self { stamps, dependence: Dependence::None });
        }

        let is_neighbour = |file: &InFile| name_of(&file.absolute) != output_name;
        if inside.iter().all(|(file, _)| is_neighbour(file)) {
            // A tensor may hold a version of the file that has been replaced since.
            let present = strict_stamp(site.place());
            stamps.extend(inside.iter().map(|&(_, stamp)| stamp).filter(|&stamp| stamp != present));
            return Ok(Self { stamps, dependence: Dependence::Neighbours });
        }
        // The job reads the array that it writes. Its neighbours go by the jobs that have written them.
        let receipts = site.receipts()?;
        for (file, _) in inside.iter().filter(|(file, _)| is_neighbour(file)) {
            stamps.push(if file.is_indirect {
                receipts.history_besides(output_name)
            } else {
                receipts.history(name_of(&file.absolute))
            });
        }
        Ok(Self { stamps, dependence: Dependence::Itself })
    }
}

/// A hash of an array's name in its file, which is never zero.
fn name_of(location: &Location) -> u64 {
    fingerprint(location.name().unwrap_or_default().trim_matches('/')) | 1
}

/// The file that `array` is in, and a hash of its name there.
fn place_of(array: &Array<'_>) -> Option<(PathBuf, u64)> {
    let file = array.file()?;
    let name = name_of(&file.absolute);
    // Stored numbers are another array than the values that they stand for.
    Some((followed(file.absolute.path()), if file.is_raw { !name } else { name }))
}

/// A hash of where the parts of `array` are, and of how they are joined.
fn makeup_of(array: &Array<'_>) -> u64 {
    let Some(joined) = array.joined() else { return fingerprint(&place_of(array)) };
    let parts: Vec<_> =
        joined.parts.iter().map(|part| (makeup_of(&part.array), &part.views)).collect();
    fingerprint(&(joined.axis, parts))
}

/// A number that changes when the values of `array` do, unless it is a function.
fn stamp_of(array: &Array<'_>) -> u64 {
    if array.joined().is_some() {
        return fingerprint(&array.leaves().map(stamp_of).collect::<Vec<_>>());
    }
    let mut file_stamps: Vec<u64> = Vec::new();
    let mut codes_hash = None;
    if let Some(file) = array.file() {
        if !is_staged(&file.absolute) {
            file_stamps.extend(file.origins.iter().map(Origin::stamp));
        }
    } else if let Some(Ok(codes)) = array.source().quantized().map(|coded| coded.load()) {
        let (descriptor, _) = einstream_quant::write_header(codes.descriptor());
        let parts = codes.parts();
        codes_hash = Some(fingerprint(&(descriptor, parts.each())));
    } else if array.info().encoded_millibytes.is_some() {
        codes_hash = hash_values(array).ok();
    }
    fingerprint(&(file_stamps, array.memory(), codes_hash))
}

fn is_staged(location: &Location) -> bool {
    let folder = folder_of(location.path()).file_name();
    folder.is_some_and(|name| name.as_encoded_bytes().starts_with(STAGED_FOLDER.as_bytes()))
}

/// A hash of all that a function computes.
fn hash_values(array: &Array<'_>) -> Result<u64> {
    let info = array.info();
    let hash = function::boxes(info, &Region::whole(&info.shape))
        .try_fold(0, |hash: u64, region| {
            Ok(fingerprint(&(hash, read_to_vec(array.source(), &region)?)))
        });
    array.source().rest();
    hash
}
