//! A virtual dataset: a list of mappings, each from some elements of another dataset to some of its own.
//!
//! A mapping may have no end along one axis. It then takes all that its source has; or, if the source's
//! name holds `%b`, one block from each of the sources numbered 0, 1, and so on. The dataset is as long
//! as its longest such mapping. libhdf5 reads a source that is missing or short as the fill value. Here
//! that is an error.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{ArrayInfo, Dims, Error, ErrorKind, Region, Result, ViewMut};
use rust_hdf5::format::messages::virtual_mapping::{VirtualMappingList, parse_source_name};
use rust_hdf5::{Hyperslab, Selection as Stored, VirtualMapping};

use super::patchwork::Patch;
use super::read::{Container, Referrer, open_referred};
use super::search::VIRTUAL_PREFIX;
use super::selection::{Comb, Selection};
use super::{guarded, read};
use crate::bytes::SharedFolder;
use crate::{Location, Origin, Source};

/// Any more sources than these are opened again for each read: a process may hold only so many files.
const MAX_OPEN_SOURCES: usize = 64;

/// The mappings of a dataset, resolved.
pub struct Resolved {
    pub shape: Dims<usize>,
    pub patches: Vec<Patch>,
    pub origins: Vec<Origin>,
}

/// A dataset that is opened for each read.
struct Reopened {
    folder: SharedFolder,
    location: Location,
    info: ArrayInfo,
}

impl Source for Reopened {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let source = read::reopen(&self.folder, &self.location)?;
        if *source.info() != self.info {
            return Err(crate::changed_error(self.location.path()));
        }
        source.read(region, into, workspace)
    }
}

/// A mapping with no end, as far as its sources go.
struct Endless {
    axis: usize,
    comb: Comb,
    /// The error for its ending before the dataset does.
    shortage: Error,
}

/// A dataset that mappings take elements from.
struct NamedSource {
    source: Arc<dyn Source>,
    /// What messages call it.
    called: String,
}

struct Resolver<'a> {
    folder: &'a SharedFolder,
    path: &'a Path,
    depth: usize,
    /// By file and name, as the mappings give them.
    sources: HashMap<(String, String), Arc<dyn Source>>,
    resolved: Resolved,
    endless: Vec<Endless>,
}

fn malformed() -> Error {
    Error::input("a mapping of it is damaged, or selects single points")
}

/// The elements that `stored` selects in an array of `shape`.
fn selection(stored: &Stored, shape: &[usize]) -> Result<Selection> {
    match stored {
        Stored::All => Ok(Selection::whole(shape)),
        Stored::None => Ok(Selection::whole(&[0])),
        Stored::Hyperslab { rank, form } if *rank == shape.len() => {
            Selection::of(form, *rank).ok_or_else(malformed)
        }
        Stored::Hyperslab { rank, .. } => Err(Error::input(format!(
            "a mapping of it has {rank} axes, but the dataset that it selects from has {}",
            shape.len()
        ))),
        Stored::Points(_) => Err(malformed()),
    }
}

/// A selection with no end: its comb on each of `rank` axes, and the axis of the endless one.
fn endless_combs(stored: &Stored, rank: usize) -> Result<Option<(Vec<Comb>, usize)>> {
    let (Stored::Hyperslab { form: Hyperslab::Regular(slab), .. }, Some(axis)) =
        (stored, stored.unlim_dim())
    else {
        return Ok(None);
    };
    let combs: Option<Vec<Comb>> = (0..rank).map(|axis| Comb::of(slab, axis)).collect();
    Ok(Some((combs.filter(|_| slab.start.len() == rank).ok_or_else(malformed)?, axis)))
}

fn lies_within(selection: &Selection, shape: &[usize]) -> bool {
    let bounds = selection.bounds();
    shape.iter().enumerate().all(|(axis, &extent)| bounds.end(axis) <= extent)
}

impl Resolver<'_> {
    /// The source of `mapping`, for the block `number` if its name counts blocks.
    fn source(&mut self, mapping: &VirtualMapping, number: usize) -> Result<NamedSource> {
        let [file, name] = [&mapping.source_file_name, &mapping.source_dset_name]
            .map(|pattern| parse_source_name(pattern).map(|pattern| pattern.build(number as u64)));
        let key = (file.map_err(|_| malformed())?, name.map_err(|_| malformed())?);
        let called = format!("{}:{}", key.0, key.1);
        if let Some(source) = self.sources.get(&key) {
            return Ok(NamedSource { source: Arc::clone(source), called });
        }
        let referrer = Referrer {
            folder: self.folder,
            path: self.path,
            variable: VIRTUAL_PREFIX,
            depth: self.depth,
        };
        let (mut opened, location) = open_referred(referrer, &key.0, &key.1)?;
        if self.sources.len() >= MAX_OPEN_SOURCES && opened.origins.len() == 1 {
            opened.origins[0].close();
            let location = Location::new(PathBuf::from(opened.origins[0].path()), location.name());
            opened.source = Box::new(Reopened {
                folder: Arc::clone(self.folder),
                location,
                info: opened.source.info().clone(),
            });
        }
        self.resolved.origins.extend(opened.origins);
        let source = Arc::clone(self.sources.entry(key).or_insert(opened.source.into()));
        Ok(NamedSource { source, called })
    }

    fn add_patch(&mut self, named: NamedSource, from: Selection, to: Selection) -> Result<()> {
        let NamedSource { source, called } = named;
        if to.len() == 0 {
            return Ok(());
        }
        let shape = &source.info().shape;
        if from.len() != to.len() || !lies_within(&from, shape) {
            return Err(Error::input(format!(
                "its source {called} has shape {}, and so lacks elements that it maps, or has too many; it may be cut short",
                einstream_tensor::format_shape(shape)
            )));
        }
        if !lies_within(&to, &self.resolved.shape) {
            return Err(malformed());
        }
        self.resolved.patches.push(Patch::new(source, from, to));
        Ok(())
    }

    fn add(&mut self, mapping: &VirtualMapping) -> Result<()> {
        let rank = self.resolved.shape.len();
        let Some((mut combs, axis)) = endless_combs(&mapping.virtual_selection, rank)? else {
            let named = self.source(mapping, 0)?;
            let from = selection(&mapping.source_selection, &named.source.info().shape)?;
            let to = selection(&mapping.virtual_selection, &self.resolved.shape)?;
            return self.add_patch(named, from, to);
        };
        if mapping.source_selection.unlim_dim().is_none() {
            return self.add_numbered(mapping, combs, axis);
        }
        let named = self.source(mapping, 0)?;
        let source_shape = &named.source.info().shape;
        let (mut from, source_axis) =
            endless_combs(&mapping.source_selection, source_shape.len())?.ok_or_else(malformed)?;
        from[source_axis].count = from[source_axis].count_below(source_shape[source_axis]);
        combs[axis].count = from[source_axis].count;
        let shortage =
            Error::input(format!("its source {} is shorter than the others", named.called));
        self.endless.push(Endless { axis, comb: combs[axis], shortage });
        self.add_patch(named, Selection::product(&from), Selection::product(&combs))
    }

    /// Adds a block from each numbered source, up to the first that is missing.
    fn add_numbered(
        &mut self,
        mapping: &VirtualMapping,
        mut combs: Vec<Comb>,
        axis: usize,
    ) -> Result<()> {
        let is_numbered =
            |name: &String| parse_source_name(name).is_ok_and(|name| name.nsubs() > 0);
        let Stored::Hyperslab { form: Hyperslab::Regular(slab), .. } = &mapping.virtual_selection
        else {
            return Err(malformed());
        };
        if !is_numbered(&mapping.source_file_name) && !is_numbered(&mapping.source_dset_name) {
            return Err(malformed());
        }
        let endless = combs[axis];
        let block = slab.block[axis] as usize;
        for number in 0.. {
            let named = match self.source(mapping, number) {
                Err(shortage) if shortage.kind() == ErrorKind::NotFound && number > 0 => {
                    let comb = Comb { count: number * block, ..endless };
                    self.endless.push(Endless { axis, comb, shortage });
                    break;
                }
                named => named?,
            };
            let start =
                endless.start.saturating_add(number.saturating_mul(slab.stride[axis] as usize));
            combs[axis] = Comb { start, count: block, ..endless };
            let from = selection(&mapping.source_selection, &named.source.info().shape)?;
            self.add_patch(named, from, Selection::product(&combs))?;
        }
        Ok(())
    }
}

/// Resolves the mappings in the global heap's object at `heap` and `index`, for a dataset whose header
/// gives `shape`. `depth` counts the references that led here.
pub fn resolve(
    container: &Container,
    heap: u64,
    index: u32,
    shape: &[usize],
    depth: usize,
) -> Result<Resolved> {
    let objects = &container.objects;
    let mappings = guarded(ErrorKind::Input, "it", || {
        if heap >= objects.file.len() {
            return Ok(Vec::new());
        }
        Ok(VirtualMappingList::decode(&objects.heap_object(heap, index)?, &objects.context)?
            .mappings)
    })?;
    // The header has the length that an endless axis had when it was written.
    let endless_axes: Dims<usize> = (0..shape.len())
        .filter(|&axis| {
            mappings.iter().any(|mapping| mapping.virtual_selection.unlim_dim() == Some(axis))
        })
        .collect();
    let mut resolved = Resolved { shape: shape.into(), patches: Vec::new(), origins: Vec::new() };
    endless_axes.iter().for_each(|&axis| resolved.shape[axis] = usize::MAX / 2);
    let mut resolver = Resolver {
        folder: &container.folder,
        path: objects.file.path(),
        depth,
        sources: HashMap::new(),
        resolved,
        endless: Vec::new(),
    };
    mappings.iter().try_for_each(|mapping| resolver.add(mapping))?;

    let Resolver { mut resolved, endless, .. } = resolver;
    for axis in endless_axes {
        resolved.shape[axis] =
            resolved.patches.iter().map(|patch| patch.end(axis)).max().unwrap_or(0);
    }
    for Endless { axis, comb, shortage } in endless {
        if (Comb { count: usize::MAX, ..comb }).count_below(resolved.shape[axis]) > comb.count {
            return Err(shortage);
        }
    }
    Ok(resolved)
}
