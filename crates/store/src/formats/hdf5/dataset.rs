//! What a dataset's header says of its elements and where they lie.

use einstream_tensor::{DType, Dims, Result};
use rust_hdf5::format::FormatResult;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::format::messages::dataspace::DataspaceMessage;
use rust_hdf5::format::messages::external_file_list::ExternalFileListMessage;
use rust_hdf5::format::messages::fill_value::FillValueMessage;
use rust_hdf5::format::messages::{
    MSG_DATA_LAYOUT, MSG_DATASPACE, MSG_DATATYPE, MSG_EXTERNAL_FILE_LIST, MSG_FILL_VALUE,
    MSG_FILL_VALUE_OLD, MSG_FILTER_PIPELINE,
};
use rust_hdf5::{Filter, FilterPipeline};

use super::datatype;
use super::objects::{Fields, Header, Objects, invalid, name_in};

/// The address of storage that is not allocated, or is in other files.
pub const NO_ADDRESS: u64 = u64::MAX;

pub struct Dataset {
    /// The element type and whether it is big-endian, or why it is none of ours.
    pub element: Result<(DType, bool)>,
    pub shape: Dims<usize>,
    /// How far each axis can grow; `None` for no limit.
    pub largest_shape: Vec<Option<u64>>,
    /// Whether it is a placeholder, with no shape at all.
    pub is_null: bool,
    pub layout: DataLayoutMessage,
    pub filters: Vec<Filter>,
    /// The files of raw bytes that hold it, one after another, if it lies outside.
    pub segments: Vec<Segment>,
    /// What stands where nothing was written, in the file's byte order, if that is not zeros.
    fill: Option<Vec<u8>>,
}

pub struct Segment {
    pub file: String,
    pub offset: u64,
    pub len: u64,
}

impl Dataset {
    pub fn read(objects: &Objects, header: &Header) -> FormatResult<Self> {
        let context = &objects.context;
        let optional = |kind| header.find(kind).map(|message| objects.body(message)).transpose();
        let required = |kind| match optional(kind)? {
            Some(body) => Ok(body),
            None => invalid("a part of a dataset's description is missing"),
        };
        let space = DataspaceMessage::decode(&required(MSG_DATASPACE)?, context)?.0;
        let largest = space.max_dims.as_ref().unwrap_or(&space.dims);
        let unlimited = u64::MAX >> (64 - 8 * u32::from(context.sizeof_size));
        let fill = match (optional(MSG_FILL_VALUE)?, optional(MSG_FILL_VALUE_OLD)?) {
            (Some(body), _) => FillValueMessage::decode(&body)?.0.fill_value,
            (None, Some(body)) => {
                let mut fields = Fields(&body);
                let len = fields.number(4)?;
                Some(fields.take(len as usize)?.to_vec())
            }
            (None, None) => None,
        };
        let filters = optional(MSG_FILTER_PIPELINE)?.map(|body| FilterPipeline::decode(&body));
        let segments = optional(MSG_EXTERNAL_FILE_LIST)?.map(|body| segments(objects, &body));
        Ok(Self {
            element: datatype::of_message(&required(MSG_DATATYPE)?, context),
            shape: space.dims.iter().map(|&extent| extent as usize).collect(),
            largest_shape: largest
                .iter()
                .map(|&extent| (extent < unlimited).then_some(extent))
                .collect(),
            is_null: space.is_null(),
            layout: layout(objects, &required(MSG_DATA_LAYOUT)?)?,
            filters: filters.transpose()?.map(|(pipeline, _)| pipeline.filters).unwrap_or_default(),
            segments: segments.transpose()?.unwrap_or_default(),
            fill,
        })
    }

    /// The shape of its chunks, if it has any.
    pub fn chunks(&self) -> Option<Dims<usize>> {
        let (DataLayoutMessage::ChunkedV3 { chunk_dims, .. }
        | DataLayoutMessage::ChunkedV4 { chunk_dims, .. }) = &self.layout
        else {
            return None;
        };
        // The bytes of an element count as one more axis.
        Some(chunk_dims.split_last()?.1.iter().map(|&extent| extent as usize).collect())
    }

    /// The element of `dtype` that stands where nothing was written, in the file's byte order.
    pub fn fill(&self, dtype: DType) -> Vec<u8> {
        let stated = self.fill.clone().filter(|element| element.len() == dtype.size());
        stated.unwrap_or_else(|| vec![0; dtype.size()])
    }
}

/// Where in the body of a contiguous layout its address is.
pub fn address_field(body: &[u8]) -> Option<usize> {
    match body {
        [1 | 2, _, 1, ..] => Some(8),
        [(3..), 1, ..] => Some(2),
        _ => None,
    }
}

fn layout(objects: &Objects, body: &[u8]) -> FormatResult<DataLayoutMessage> {
    // The oldest contiguous layouts state no size, so the library will not decode them alone.
    let Some(field) = address_field(body) else {
        return Ok(DataLayoutMessage::decode(body, &objects.context)?.0);
    };
    let mut fields = Fields(body);
    fields.take(field)?;
    let address = fields.address(&objects.context)?.unwrap_or(NO_ADDRESS);
    Ok(DataLayoutMessage::Contiguous { version: body[0], address, size: 0 })
}

fn segments(objects: &Objects, body: &[u8]) -> FormatResult<Vec<Segment>> {
    let list = ExternalFileListMessage::decode(body, &objects.context)?.0;
    let heap = objects.local_heap(list.heap_addr)?;
    let segments = list.slots.iter().map(|slot| Segment {
        file: String::from_utf8_lossy(name_in(&heap, slot.name_offset)).into(),
        offset: slot.offset,
        len: slot.size,
    });
    Ok(segments.collect())
}
