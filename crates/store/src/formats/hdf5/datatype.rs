//! HDF5's types for our element types.
//!
//! h5py stores booleans as an enum and complex numbers as a compound of `r` and `i`; MATLAB calls
//! the parts `real` and `imag`. HDF5 2.0 has a class of its own for them.

use einstream_tensor::{DType, Error, Result};
use rust_hdf5::format::FormatContext;
use rust_hdf5::format::messages::datatype::CompoundMember;
use rust_hdf5::{ByteOrder, DatatypeMessage as Type};

/// The little-endian HDF5 type for `dtype`.
pub fn encode(dtype: DType) -> Type {
    let part = |name: &str, index: usize| CompoundMember {
        name: name.into(),
        offset: (index * dtype.real().size()) as u32,
        datatype: encode(dtype.real()),
    };
    match dtype {
        DType::Bool => Type::bool_type(),
        DType::I8 => Type::i8_type(),
        DType::I16 => Type::i16_type(),
        DType::I32 => Type::i32_type(),
        DType::I64 => Type::i64_type(),
        DType::U8 => Type::u8_type(),
        DType::U16 => Type::u16_type(),
        DType::U32 => Type::u32_type(),
        DType::U64 => Type::u64_type(),
        DType::F16 => Type::f16_type(),
        DType::F32 => Type::f32_type(),
        DType::F64 => Type::f64_type(),
        DType::BF16 => {
            let mut bf16 = Type::f16_type();
            if let Type::FloatingPoint {
                exponent_location,
                exponent_size,
                mantissa_size,
                exponent_bias,
                ..
            } = &mut bf16
            {
                (*exponent_location, *exponent_size, *mantissa_size, *exponent_bias) =
                    (7, 8, 7, 127);
            }
            bf16
        }
        // Never written. No number type that is stored equals this.
        DType::F8E4M3 | DType::F8E5M2 => Type::fixed_string(1),
        _ => Type::compound(dtype.size() as u32, vec![part("r", 0), part("i", 1)]),
    }
}

fn refuse(what: &str) -> Error {
    Error::input(format!("its elements are {what}, which einstream cannot compute with"))
}

/// The element type that the message `body` describes, and whether it is stored big-endian.
pub fn of_message(body: &[u8], context: &FormatContext) -> Result<(DType, bool)> {
    /// The class, with the version that has it, and the flags for two equal parts, real and imaginary.
    const COMPLEX: [u8; 4] = [0x5b, 1, 0, 0];
    let parse = |body| match Type::decode(body, context) {
        Ok((stored, _)) => Ok(stored),
        Err(cause) => Err(refuse(&format!("of a type that is damaged or unknown ({cause})"))),
    };
    // The library does not know that class. After its size comes the type of its parts.
    let Some((size, part)) = body.strip_prefix(&COMPLEX).and_then(<[u8]>::split_first_chunk) else {
        return decode(&parse(body)?);
    };
    let datatype = parse(part)?;
    let member = |name: &str, offset| CompoundMember {
        name: name.into(),
        offset,
        datatype: datatype.clone(),
    };
    let members = vec![member("r", 0), member("i", datatype.element_size())];
    decode(&Type::compound(u32::from_le_bytes(*size), members))
}

/// The element type, and whether it is stored big-endian.
pub fn decode(stored: &Type) -> Result<(DType, bool)> {
    let complex = |(real, is_big_endian): (DType, bool)| match real {
        DType::F32 | DType::F64 if stored.element_size() as usize == 2 * real.size() => {
            Ok((DType::promote([real, DType::C64]), is_big_endian))
        }
        _ => Err(refuse("complex numbers of an unusual kind")),
    };
    match stored {
        Type::FixedPoint { .. } | Type::FloatingPoint { .. } => {
            let mut little = stored.clone();
            if let Type::FixedPoint { byte_order, .. } | Type::FloatingPoint { byte_order, .. } =
                &mut little
            {
                *byte_order = ByteOrder::LittleEndian;
            }
            let dtype = DType::all().find(|&dtype| !dtype.is_complex() && encode(dtype) == little);
            match stored.scalar_byte_order() {
                Some(ByteOrder::LittleEndian) => dtype.map(|dtype| (dtype, false)),
                Some(ByteOrder::BigEndian) => dtype.map(|dtype| (dtype, true)),
                #[allow(unreachable_patterns, reason = "VAX order")]
                _ => None,
            }
            .ok_or_else(|| {
                refuse(&format!("numbers of a non-standard {}-byte format", stored.element_size()))
            })
        }
        Type::Enum { base, members }
            if members.iter().map(|m| m.name.as_str()).eq(["FALSE", "TRUE"])
                && base.element_size() == 1 =>
        {
            Ok((DType::Bool, false))
        }
        Type::Enum { base, .. } => decode(base),
        Type::Compound { members, .. } => match &members[..] {
            [re, im]
                if matches!(
                    (&*re.name, &*im.name),
                    ("r", "i") | ("re", "im") | ("real", "imag")
                ) && (re.offset, im.offset) == (0, re.datatype.element_size())
                    && re.datatype == im.datatype =>
            {
                complex(decode(&re.datatype)?)
            }
            _ => Err(refuse("records")),
        },
        Type::FixedString { .. } | Type::VarLenString { .. } => Err(refuse("strings")),
        _ => Err(refuse("not numbers")),
    }
}
