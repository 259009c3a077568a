//! The header of a netCDF-3 file, read and written. All its numbers are big-endian, and names and
//! values are padded to four bytes.

use std::io::{BufReader, Read};

use einstream_tensor::{DType, Dims, Layout, Result, Scalar};

use crate::bytes::{Object, Stream};
use crate::formats::{cf, damaged};

/// What the lists of dimensions, variables and attributes begin with.
const DIMENSIONS_TAG: u64 = 10;
const VARIABLES_TAG: u64 = 11;
const ATTRIBUTES_TAG: u64 = 12;

/// By netCDF's number for it, from 1: a type. `None` is text.
const TYPES: [Option<DType>; 11] = [
    Some(DType::I8),
    None,
    Some(DType::I16),
    Some(DType::I32),
    Some(DType::F32),
    Some(DType::F64),
    Some(DType::U8),
    Some(DType::U16),
    Some(DType::U32),
    Some(DType::I64),
    Some(DType::U64),
];

/// The variants before CDF-5 have only this many of them.
const CLASSIC_TYPES: usize = 6;

/// netCDF's own limit.
const MAX_RANK: usize = 1024;

/// Far above any real file's. It bounds what a damaged one can make us allocate.
const MAX_HEADER_BYTES: usize = 64 << 20;

/// The byte after `CDF`.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Classic = 1,
    WideOffsets = 2,
    WideData = 5,
}

#[derive(Clone)]
pub struct Dimension {
    pub name: String,
    /// Zero for the unlimited dimension.
    pub length: usize,
}

#[derive(Clone)]
pub struct Attribute {
    pub name: String,
    dtype: Option<DType>,
    bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    /// By axis: a position in the list of dimensions.
    pub dimensions: Vec<usize>,
    pub attributes: Vec<Attribute>,
    /// `None` for text.
    pub dtype: Option<DType>,
    /// Where its data starts.
    pub offset: usize,
}

#[derive(Clone)]
pub struct Header {
    pub variant: Variant,
    /// The length of the unlimited dimension.
    pub records: usize,
    pub dimensions: Vec<Dimension>,
    attributes: Vec<Attribute>,
    pub variables: Vec<Variable>,
    /// The bytes from one record to the next.
    pub record_bytes: usize,
    /// Its length in the file that it was read from.
    pub stored_bytes: usize,
}

impl Variant {
    pub fn of(file: &dyn Object) -> Option<Self> {
        let has_magic = |variant: &Self| file.has_magic(0, &[b'C', b'D', b'F', *variant as u8]);
        [Self::Classic, Self::WideOffsets, Self::WideData].into_iter().find(has_magic)
    }

    pub fn holds(self, dtype: DType) -> bool {
        let count = if self == Self::WideData { TYPES.len() } else { CLASSIC_TYPES };
        TYPES[..count].contains(&Some(dtype))
    }

    fn count_width(self) -> usize {
        if self == Self::WideData { 8 } else { 4 }
    }

    fn offset_width(self) -> usize {
        if self == Self::Classic { 4 } else { 8 }
    }

    /// A count with every bit set, which means "unknown" or "too large".
    fn no_count(self) -> u64 {
        u64::MAX >> (64 - 8 * self.count_width())
    }
}

fn element_size(dtype: Option<DType>) -> usize {
    dtype.map_or(1, DType::size)
}

/// `bytes` with their padding.
pub fn padded(bytes: usize) -> usize {
    bytes.saturating_add(3) / 4 * 4
}

impl Variable {
    pub fn attribute(&self, name: &str) -> Option<cf::Attribute> {
        let attribute = self.attributes.iter().find(|attribute| attribute.name == name)?;
        let Some(dtype) = attribute.dtype else {
            let text = String::from_utf8_lossy(&attribute.bytes);
            return Some(cf::Attribute::Text(text.trim_end_matches('\0').into()));
        };
        let number =
            |element: &[u8]| Scalar::read(dtype, &Vec::from_iter(element.iter().copied().rev()));
        let numbers = attribute.bytes.chunks_exact(dtype.size()).map(number);
        Some(cf::Attribute::Numbers(dtype, numbers.collect()))
    }
}

struct Parser<'a> {
    file: &'a dyn Object,
    stream: BufReader<Stream<'a>>,
    variant: Variant,
    position: usize,
}

impl Parser<'_> {
    fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        self.position = self.position.saturating_add(len);
        if self.position as u64 > self.file.len() {
            return Err(damaged(self.file.path(), "its header runs past its end"));
        }
        if self.position > MAX_HEADER_BYTES {
            return Err(damaged(self.file.path(), "its header is over the limit of 64 MiB"));
        }
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).map_err(|cause| damaged(self.file.path(), cause))?;
        Ok(bytes)
    }

    fn take_padded(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = self.take(padded(len))?;
        bytes.truncate(len);
        Ok(bytes)
    }

    fn number(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn count(&mut self) -> Result<usize> {
        Ok(self.number(self.variant.count_width())? as usize)
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count()?;
        let bytes = self.take_padded(len)?;
        String::from_utf8(bytes).map_err(|_| damaged(self.file.path(), "a name is not UTF-8"))
    }

    fn dtype(&mut self) -> Result<Option<DType>> {
        let number = self.number(4)?;
        let dtype = TYPES.get(number.wrapping_sub(1) as usize).copied();
        dtype.ok_or_else(|| damaged(self.file.path(), format_args!("there is no type {number}")))
    }

    fn list<T>(&mut self, tag: u64, entry: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let found = self.number(4)?;
        let count = self.count()?;
        if found != tag && count > 0 {
            return Err(damaged(self.file.path(), "a list in its header has the wrong tag"));
        }
        (0..count).map(|_| entry(self)).collect()
    }

    fn dimension(&mut self) -> Result<Dimension> {
        Ok(Dimension { name: self.name()?, length: self.count()? })
    }

    fn attribute(&mut self) -> Result<Attribute> {
        let name = self.name()?;
        let dtype = self.dtype()?;
        let len = self.count()?.saturating_mul(element_size(dtype));
        Ok(Attribute { name, dtype, bytes: self.take_padded(len)? })
    }

    fn variable(&mut self, known: &[Dimension]) -> Result<Variable> {
        let name = self.name()?;
        let rank = self.count()?;
        let dimensions: Vec<usize> =
            (0..rank.min(MAX_RANK)).map(|_| self.count()).collect::<Result<_>>()?;
        let is_valid = |(axis, &number): (usize, &usize)| {
            known.get(number).is_some_and(|dimension| dimension.length > 0 || axis == 0)
        };
        if rank > MAX_RANK || !dimensions.iter().enumerate().all(is_valid) {
            return Err(damaged(self.file.path(), format_args!("{name} has invalid dimensions")));
        }
        let attributes = self.list(ATTRIBUTES_TAG, Self::attribute)?;
        let dtype = self.dtype()?;
        // Its size follows from its shape, and may not fit this field.
        self.count()?;
        let offset = self.number(self.variant.offset_width())? as usize;
        Ok(Variable { name, dimensions, attributes, dtype, offset })
    }
}

struct Encoder {
    variant: Variant,
    bytes: Vec<u8>,
}

impl Encoder {
    fn number(&mut self, number: u64, width: usize) {
        self.bytes.extend(&number.to_be_bytes()[8 - width..]);
    }

    fn count(&mut self, count: usize) {
        self.number((count as u64).min(self.variant.no_count()), self.variant.count_width());
    }

    fn put_padded(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.bytes.resize(padded(self.bytes.len()), 0);
    }

    fn name(&mut self, name: &str) {
        self.count(name.len());
        self.put_padded(name.as_bytes());
    }

    fn dtype(&mut self, dtype: Option<DType>) {
        let before = TYPES.iter().take_while(|&&other| other != dtype).count();
        self.number(before as u64 + 1, 4);
    }

    fn list<T>(&mut self, tag: u64, entries: &[T], put: impl Fn(&mut Self, &T)) {
        self.number(if entries.is_empty() { 0 } else { tag }, 4);
        self.count(entries.len());
        entries.iter().for_each(|entry| put(self, entry));
    }

    fn attribute(&mut self, attribute: &Attribute) {
        self.name(&attribute.name);
        self.dtype(attribute.dtype);
        self.count(attribute.bytes.len() / element_size(attribute.dtype));
        self.put_padded(&attribute.bytes);
    }
}

impl Header {
    pub fn read(file: &dyn Object) -> Result<Self> {
        let variant =
            Variant::of(file).ok_or_else(|| damaged(file.path(), "it is not netCDF-3"))?;
        let mut parser = Parser { file, stream: Stream::buffered(file, 4), variant, position: 4 };
        let records = parser.count()?;
        let dimensions = parser.list(DIMENSIONS_TAG, Parser::dimension)?;
        let attributes = parser.list(ATTRIBUTES_TAG, Parser::attribute)?;
        let variables = parser.list(VARIABLES_TAG, |parser| parser.variable(&dimensions))?;
        let mut header = Self {
            variant,
            records,
            dimensions,
            attributes,
            variables,
            record_bytes: 0,
            stored_bytes: parser.position,
        };
        header.record_bytes = header.measure_record();
        // A writer that could not seek back left the records uncounted.
        if records as u64 == variant.no_count() {
            let start = header.record_variables().map(|variable| variable.offset).min();
            let bytes = start.map_or(0, |start| (file.len() as usize).saturating_sub(start));
            header.records = bytes / header.record_bytes.max(1);
        }
        Ok(header)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let variant = self.variant;
        let mut encoder = Encoder { variant, bytes: vec![b'C', b'D', b'F', variant as u8] };
        encoder.count(self.records);
        encoder.list(DIMENSIONS_TAG, &self.dimensions, |encoder, dimension| {
            encoder.name(&dimension.name);
            encoder.count(dimension.length);
        });
        encoder.list(ATTRIBUTES_TAG, &self.attributes, Encoder::attribute);
        encoder.list(VARIABLES_TAG, &self.variables, |encoder, variable| {
            encoder.name(&variable.name);
            encoder.count(variable.dimensions.len());
            variable.dimensions.iter().for_each(|&number| encoder.count(number));
            encoder.list(ATTRIBUTES_TAG, &variable.attributes, Encoder::attribute);
            encoder.dtype(variable.dtype);
            encoder.count(padded(self.slab_bytes(variable)));
            encoder.number(variable.offset as u64, variant.offset_width());
        });
        encoder.bytes
    }

    /// Whether the variable's first axis is the unlimited dimension.
    pub fn is_in_records(&self, variable: &Variable) -> bool {
        variable.dimensions.first().is_some_and(|&number| self.dimensions[number].length == 0)
    }

    fn record_variables(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().filter(|variable| self.is_in_records(variable))
    }

    /// The bytes of a variable that lie in one piece: all, or those of one record.
    pub fn slab_bytes(&self, variable: &Variable) -> usize {
        let lengths = variable.dimensions.iter().map(|&number| self.dimensions[number].length);
        lengths
            .filter(|&length| length > 0)
            .fold(element_size(variable.dtype), usize::saturating_mul)
    }

    /// The bytes of a record, which has a padded slab of each variable. A lone one is not padded.
    pub fn measure_record(&self) -> usize {
        match Vec::from_iter(self.record_variables().map(|variable| self.slab_bytes(variable)))[..]
        {
            [only] => only,
            ref slabs => slabs.iter().map(|&bytes| padded(bytes)).fold(0, usize::saturating_add),
        }
    }

    pub fn length(&self, dimension: &Dimension) -> usize {
        if dimension.length == 0 { self.records } else { dimension.length }
    }

    pub fn shape(&self, variable: &Variable) -> Dims<usize> {
        variable.dimensions.iter().map(|&number| self.length(&self.dimensions[number])).collect()
    }

    pub fn dimension_names(&self, variable: &Variable) -> Vec<Option<String>> {
        let name = |&number: &usize| Some(self.dimensions[number].name.clone());
        variable.dimensions.iter().map(name).collect()
    }

    /// Where the elements of a variable of `dtype` lie in the file.
    pub fn layout(&self, variable: &Variable, dtype: DType) -> Result<Layout> {
        let shape = self.shape(variable);
        einstream_tensor::checked_bytes(dtype, &shape)?;
        let mut layout = Layout { offset: variable.offset, ..Layout::row_major(dtype, &shape) };
        if self.is_in_records(variable) && self.records > 1 {
            layout.strides[0] = isize::try_from(self.record_bytes).unwrap_or(isize::MAX);
        }
        Ok(layout)
    }
}
