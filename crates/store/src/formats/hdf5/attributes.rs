//! An object's attributes: in its header, or, if they are many, in a heap.

use einstream_tensor::Scalar;
use rust_hdf5::DatatypeMessage as Type;
use rust_hdf5::format::dense_attr::read_dense_attributes;
use rust_hdf5::format::global_heap::decode_vlen_reference;
use rust_hdf5::format::messages::attr_info::AttributeInfoMessage;
use rust_hdf5::format::messages::attribute::{AttributeEntry, AttributeMessage};
use rust_hdf5::format::messages::{MSG_ATTR_INFO, MSG_ATTRIBUTE};
use rust_hdf5::format::{FormatError, FormatResult};

use super::datatype;
use super::objects::{Header, Objects, name_in};
use crate::formats::cf::Attribute;

/// The attributes of one object, in the order of their creation.
pub struct Attributes<'a> {
    objects: &'a Objects,
    pub entries: Vec<AttributeEntry>,
    /// Whether some are stored in a way that the library does not read.
    pub has_unread: bool,
}

impl<'a> Attributes<'a> {
    pub fn read(objects: &'a Objects, header: &Header) -> FormatResult<Self> {
        let mut attributes = Self { objects, entries: Vec::new(), has_unread: false };
        for message in &header.messages {
            if message.kind == MSG_ATTRIBUTE {
                let entry = AttributeEntry::parse(&objects.body(message)?, &objects.context)?;
                attributes.entries.push(entry.with_creation_index(message.order));
            } else if message.kind == MSG_ATTR_INFO {
                let info = AttributeInfoMessage::decode(&message.body, &objects.context)?.0;
                if info.fractal_heap_address >= objects.file.len() {
                    continue;
                }
                match read_dense_attributes(&info, &objects.context, &mut { objects }) {
                    Err(FormatError::UnsupportedFeature(_)) => attributes.has_unread = true,
                    entries => attributes.entries.extend(entries?),
                }
            }
        }
        attributes.entries.sort_by_key(AttributeEntry::creation_index);
        Ok(attributes)
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name() == name)
    }

    fn message(&self, name: &str) -> Option<&AttributeMessage> {
        self.entries.iter().find(|entry| entry.name() == name)?.readable()
    }

    /// The bytes of each element of an attribute of variable length.
    fn sequences(&self, message: &AttributeMessage) -> FormatResult<Vec<Vec<u8>>> {
        let sequence = |element| match decode_vlen_reference(element, &self.objects.context)? {
            (0, ..) => Ok(Vec::new()),
            (_, heap, index) => self.objects.heap_object(heap, index),
        };
        message.data.chunks_exact(8 + self.objects.width()).map(sequence).collect()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let message = self.message(name)?;
        let bytes = match message.datatype {
            Type::FixedString { .. } => message.data.clone(),
            Type::VarLenString { .. } => self.sequences(message).ok()?.into_iter().next()?,
            _ => return None,
        };
        Some(String::from_utf8_lossy(name_in(&bytes, 0)).trim_end().into())
    }

    /// The attribute `name`, if it is text or numbers.
    pub fn get(&self, name: &str) -> Option<Attribute> {
        if let Some(text) = self.text(name) {
            return Some(Attribute::Text(text));
        }
        let message = self.message(name)?;
        let (dtype, is_big_endian) = datatype::decode(&message.datatype).ok()?;
        let mut bytes = message.data.clone();
        if is_big_endian {
            bytes.chunks_exact_mut(dtype.real().size()).for_each(<[u8]>::reverse);
        }
        let values = bytes.chunks_exact(dtype.size()).map(|element| Scalar::read(dtype, element));
        Some(Attribute::Numbers(dtype, values.collect()))
    }

    /// The attribute `name` as whole numbers; none if it is anything else.
    pub fn integers(&self, name: &str) -> Vec<i64> {
        match self.get(name) {
            Some(Attribute::Numbers(_, values)) => {
                values.into_iter().map(einstream_tensor::Element::from_scalar).collect()
            }
            _ => Vec::new(),
        }
    }

    /// For each element of an attribute that holds lists of references, the objects' addresses.
    pub fn reference_lists(&self, name: &str) -> FormatResult<Vec<Vec<u64>>> {
        let width = self.objects.width();
        let holds_addresses = |message: &&AttributeMessage| match &message.datatype {
            Type::VarLenSequence { base } => {
                **base == Type::object_reference(&self.objects.context)
            }
            _ => false,
        };
        let Some(message) = self.message(name).filter(holds_addresses) else {
            return Ok(Vec::new());
        };
        let addresses =
            |list: Vec<u8>| list.chunks_exact(width).map(einstream_tensor::little_endian).collect();
        Ok(self.sequences(message)?.into_iter().map(addresses).collect())
    }
}
