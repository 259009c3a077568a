//! What tells a job from any other, and whether an output holds its result.

use std::cell::LazyCell;

use einstream_store::{
    Dependence, Destination, Origin, Receipt, Site, Source, WriteOptions, fingerprint, folder_of,
    followed, strict_stamp,
};
use einstream_tensor::{Layout, Region, ViewMut};

use crate::settings::Settings;
use crate::tensor::file::InFile;
use crate::{Error, Location, Result, Tensor};

/// What the name of a folder begins with, whose files are copies of operands and are named for their
/// values. The Python package makes such copies for a cluster.
const STAGED_FOLDER: &str = ".einstream-staged-";

/// Functions of up to this many bytes in all are computed once more, where it matters what they hold.
const MAX_HASHED_FUNCTION_BYTES: f64 = 64e6;

pub struct Identity {
    /// A hash of the graph, the inputs' places and the output's options.
    pub job: u64,
    /// By source: a number that changes when it does.
    pub inputs: Vec<u64>,
    /// Whether the receipt covers all the values. A function's are not known without computing them.
    pub is_certain: bool,
    receipt: Receipt,
}

/// A hash of an array's name in its file.
fn name_of(location: &Location) -> u64 {
    fingerprint(location.name().unwrap_or_default().trim_matches('/')) | 1
}

/// A number that changes when the values of `source` do, unless it is a function.
fn stamp_of(source: &Tensor<'_>) -> u64 {
    let is_staged = |location: &Location| {
        let folder = folder_of(location.path()).file_name();
        folder.is_some_and(|name| name.as_encoded_bytes().starts_with(STAGED_FOLDER.as_bytes()))
    };
    let file = source.file().filter(|file| !is_staged(&file.absolute));
    let stamps: Vec<u64> = file.iter().flat_map(|file| &file.origins).map(Origin::stamp).collect();
    let coded =
        source.source().and_then(|source| source.quantized()).filter(|_| source.file().is_none());
    let codes = coded.and_then(|coded| coded.load().ok()).map(|codes| {
        let parts = codes.parts();
        fingerprint(&(
            format!("{:?}", codes.descriptor()),
            parts.codes,
            parts.scales,
            parts.zero_points,
        ))
    });
    fingerprint(&(stamps, source.memory(), codes))
}

/// A hash of all that a function computes.
fn hash_values(source: &dyn Source) -> Result<u64> {
    let info = source.info();
    let mut workspace = vec![0; info.workspace_bytes];
    let mut hash_next = |hash: u64, region: Region| {
        let mut bytes = vec![0; region.len() * info.dtype.size()];
        let layout = Layout::row_major(info.dtype, &region.shape);
        source.read(&region, ViewMut { bytes: &mut bytes, layout }, &mut workspace)?;
        Ok(fingerprint(&(hash, bytes)))
    };
    let hash =
        Tensor::function_boxes(info, &Region::whole(&info.shape)).try_fold(0, &mut hash_next);
    source.rest();
    hash
}

/// The receipt of a job on `destination` that no later one can be known to repeat.
pub fn anonymous_receipt(destination: &Destination) -> Receipt {
    Receipt {
        job: fingerprint(&(std::time::SystemTime::now(), std::process::id())),
        array: name_of(destination.location()),
        dependence: if destination.options().updates {
            Dependence::Itself
        } else {
            Dependence::None
        },
    }
}

impl Identity {
    pub fn of(
        settings: &Settings<'_>,
        result: &Tensor<'_>,
        site: &Site,
        destination: &Destination,
    ) -> Self {
        let array = name_of(destination.location());
        let (graph, sources) = result.graph();
        let place = |source: &Tensor<'_>| {
            let file = source.file()?;
            let name = name_of(&file.absolute);
            // Stored numbers are another array than the values that they stand for.
            Some((followed(file.absolute.path()), if file.is_raw { !name } else { name }))
        };
        let places: Vec<_> = sources.iter().map(place).collect();
        let WriteOptions { chunks, compression, order, drop_below, .. } = destination.options();
        let storage = (chunks, compression, order, drop_below.map(f64::to_bits));
        let tolerance =
            settings.tolerance.map(|tolerance| [tolerance.rtol, tolerance.atol].map(f64::to_bits));
        let job =
            fingerprint(&(graph.nodes(), &places, array, storage, (settings.precision, tolerance)));

        let inputs: Vec<u64> = sources.iter().map(stamp_of).collect();
        // The output's own stamp changes with this very job, so what is read from it goes by its name.
        let mut outside = Vec::new();
        let mut inside: Vec<(&InFile, u64)> = Vec::new();
        let is_output = |origin: &&Origin| followed(origin.path()) == site.place();
        for (source, &stamp) in sources.iter().zip(&inputs) {
            let origins = source.file().map_or(&[][..], |file| &file.origins);
            match source.file().zip(origins.iter().find(is_output)) {
                Some((file, origin)) => {
                    inside.push((file, origin.stamp()));
                    outside.extend(
                        origins.iter().filter(|origin| !is_output(origin)).map(Origin::stamp),
                    );
                }
                None => outside.push(stamp),
            }
        }
        let is_neighbour = |file: &InFile| name_of(&file.absolute) != array;
        let dependence = if inside.is_empty() {
            Dependence::None
        } else if inside.iter().all(|(file, _)| is_neighbour(file)) {
            // A tensor may hold a version of the file that has been replaced since.
            let present = strict_stamp(site.place());
            outside
                .extend(inside.iter().map(|&(_, stamp)| stamp).filter(|&stamp| stamp != present));
            Dependence::Neighbours
        } else {
            let receipts = LazyCell::new(|| site.receipts());
            for (file, _) in inside.iter().filter(|(file, _)| is_neighbour(file)) {
                outside.push(if file.is_indirect {
                    receipts.history_besides(array)
                } else {
                    receipts.history(name_of(&file.absolute))
                });
            }
            Dependence::Itself
        };
        let receipt = Receipt { job: fingerprint(&(job, outside)), array, dependence };
        Self { job, inputs, is_certain: !sources.iter().any(Tensor::is_function), receipt }
    }

    /// The same with a receipt that covers the values of the functions in `result`, if they are small
    /// and the job adds to its output. Any other job can safely be done again.
    pub fn with_values(mut self, result: &Tensor<'_>) -> Result<Self> {
        let sources = result.graph().1;
        let functions =
            || sources.iter().filter(|source| source.is_function()).filter_map(Tensor::source);
        let bytes: f64 = functions().map(|function| function.info().bytes()).sum();
        let is_cumulative = self.receipt.dependence == Dependence::Itself;
        if is_cumulative && !self.is_certain && bytes <= MAX_HASHED_FUNCTION_BYTES {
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

    /// The receipt for a result that `missed` its tolerance, or did not.
    pub fn receipt(&self, missed: bool) -> Receipt {
        Receipt { job: if missed { !self.receipt.job } else { self.receipt.job }, ..self.receipt }
    }

    /// If the output has a receipt for this job, whether that missed its tolerance. Unless the
    /// identity is certain, the receipt may be for other values.
    pub fn find_receipt(&self, site: &Site) -> Option<bool> {
        let receipts = site.receipts();
        [false, true].into_iter().find(|&missed| receipts.has(self.receipt(missed)))
    }

    /// If the output is known to hold the job's result, whether that missed its tolerance.
    pub fn finished(&self, site: &Site) -> Option<bool> {
        self.is_certain.then(|| self.find_receipt(site)).flatten()
    }

    /// An error if the job adds to `output`, and may or may not have done so already.
    pub fn check_decidable(&self, site: &Site, output: &Location) -> Result<()> {
        let why = if self.receipt.dependence != Dependence::Itself {
            return Ok(());
        } else if site.receipts().is_lost() {
            "the hidden file with its receipts is gone"
        } else if !self.is_certain && self.find_receipt(site).is_some() {
            "one like it has, but the values of an operand that is computed on demand cannot be compared"
        } else {
            return Ok(());
        };
        Err(Error::request(format!(
            "cannot tell whether this job has been applied to {output} already: {why}; leave out --resume to apply it"
        )))
    }
}
