//! A new file of many arrays, such as a model, which appears when all are written.

use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, Error, ErrorKind, Layout, OptionName, Region, Result, View, message,
};

use crate::bytes::{Refusals, WorkFile, inquire, is_url, local_folder};
use crate::commit::{StagedFile, StagedFolder, is_occupied};
use crate::formats::boxes::write_box;
use crate::formats::{Archiver, Format, InputFile, file_info};
use crate::{Built, Claim, Destination, Location, Member, Sink, check_space, folder_of};

/// A file of arrays that is being written.
pub struct Archive {
    draft: Draft,
    members: Vec<Member>,
    /// Dropped last, and with it the files aside.
    claim: Claim,
}

enum Draft {
    /// One file, with room for each member at its layout.
    File { staged: Box<StagedFile>, layouts: Vec<Layout> },
    /// A store at `root`. That lies within the staged folder, so that the hidden files of its arrays,
    /// which lie beside it, go with the claim.
    Store { staged: StagedFolder, root: PathBuf },
}

/// A member's part of a file.
struct Section<'a> {
    file: &'a WorkFile,
    layout: &'a Layout,
    info: ArrayInfo,
}

impl Sink for Section<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        write_box(self.file, &self.layout.slice(region), data, workspace)
    }
}

/// The format of an archive at `path` and its way of writing one; an error unless it may be written.
fn checked_format(path: &Path, overwrite: bool) -> Result<(&'static Format, Archiver)> {
    if is_url(path) {
        let refusal =
            "a file of many arrays cannot be written in a bucket; write it to a disk and upload it";
        return Err(Error::request(refusal));
    }
    let folder = local_folder();
    let format = Format::for_output(&folder, path)?;
    let Some(archiver) = format.archiver(path) else {
        return Err(Error::request(
            "many arrays go into a .safetensors, .h5 or .zarr file; or name one array",
        ));
    };
    let shown = path.display();
    let exists = match archiver {
        Archiver::File { .. } => is_occupied(path)?,
        Archiver::Folder { .. } => folder.has(path),
    };
    if let Archiver::Folder { is_store } = archiver
        && exists
        && !is_store(&*folder, path)
    {
        let name = format.name;
        let message = format!("{shown} exists; it is not a {name} store, so choose another output");
        return Err(Error::new(ErrorKind::Exists, message));
    }
    if exists && !overwrite {
        let message =
            message!("{shown} exists; use ", OptionName::Overwrite, " to replace all of it");
        return Err(Error::of_kind(ErrorKind::Exists, message));
    }
    check_space(folder_of(path), 0.0, "the result")?;
    Ok((format, archiver))
}

impl Archive {
    /// An error unless an archive may be written at `path`.
    pub fn check(path: &Path, overwrite: bool) -> Result<()> {
        checked_format(path, overwrite).map(drop)
    }

    /// Whether an archive at `path` would be a GGUF model.
    pub fn is_gguf(path: &Path) -> bool {
        Format::of_blocks().has_extension_of(path)
    }

    /// Starts the file aside. It keeps the notes of the file `origin`, where its format can.
    pub fn begin(
        path: &Path,
        members: Vec<Member>,
        origin: &Location,
        overwrite: bool,
    ) -> Result<Self> {
        let claim = Claim::take(&Location::new(path, None))?;
        let (format, archiver) = checked_format(path, overwrite)?;
        claim.clear();
        let draft = match archiver {
            Archiver::File { lay_out } => {
                let staged = StagedFile::begin(path, claim.site())?;
                let origin = InputFile::new(&origin.folder()?, &origin.path);
                let layouts = inquire(&*origin.folder, Refusals::Explain, || {
                    lay_out(&staged, &members, &origin)
                })?;
                let end_of =
                    |layout: &Layout| layout.offset + layout.reach().unwrap_or_default().len();
                staged.file().reserve(layouts.iter().map(end_of).max().unwrap_or(0) as u64)?;
                Draft::File { staged: Box::new(staged), layouts }
            }
            Archiver::Folder { .. } => {
                let staged = StagedFolder::begin(path, claim.site())?;
                let root = staged.aside().join("store").with_extension(format.extensions[0]);
                Draft::Store { staged, root }
            }
        };
        Ok(Self { draft, members, claim })
    }

    /// Has `write` write the member number `index`.
    pub fn fill<T>(&self, index: usize, write: impl FnOnce(&dyn Sink) -> Result<T>) -> Result<T> {
        match &self.draft {
            Draft::File { staged, layouts } => {
                let layout = &layouts[index];
                write(&Section { file: staged.file(), layout, info: file_info(layout.clone()) })
            }
            Draft::Store { root, .. } => {
                let Member { name, dtype, shape, .. } = &self.members[index];
                let location = Location::new(root, Some(name));
                let destination = Destination::in_new_file(&location, *dtype, shape)?;
                let claim = Claim::take(&location)?;
                let sink = destination.begin(&claim, false)?;
                let outcome = write(&*sink)?;
                claim.publish(sink)?;
                Ok(outcome)
            }
        }
    }

    /// Syncs the file and puts it in place, unless another run has taken the claim over.
    pub fn commit(self) -> Result<()> {
        let seal = |_: Built<'_>| self.claim.check();
        match self.draft {
            Draft::File { staged, .. } => staged.commit(&seal),
            // Each array was made durable when it was published within the store.
            Draft::Store { staged, root } => staged.commit_inner(&root, &seal),
        }
    }
}
