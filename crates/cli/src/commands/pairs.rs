//! The values of `--unpack` and `--pack`.

use std::str::FromStr;

use einstream_engine::Tensor;
use einstream_tensor::Result;

/// The axes to unpack or to pack.
#[derive(Clone)]
pub enum Pairs {
    /// Four axes, as two packed pairs.
    S4,
    /// Four axes, as a packed pair of those.
    S8,
    /// These in turn, each with its sign.
    Axes(Vec<(usize, i64)>),
}

impl FromStr for Pairs {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let axis = |item: &str| {
            let (number, sign) = item.strip_suffix('a').map_or((item, 1), |number| (number, -1));
            Some((number.trim().parse().ok()?, sign))
        };
        match text {
            "s4" => Ok(Self::S4),
            "s8" => Ok(Self::S8),
            _ => text
                .split(',')
                .map(axis)
                .collect::<Option<_>>()
                .map(Self::Axes)
                .ok_or_else(|| "write s4, s8, or axes like 1,0a".into()),
        }
    }
}

impl Pairs {
    pub fn unpack<'a>(&self, tensor: &Tensor<'a>) -> Result<Tensor<'a>> {
        match self {
            Self::S4 => tensor.unpacked("s4"),
            Self::S8 => tensor.unpacked("s8"),
            Self::Axes(axes) => axes
                .iter()
                .try_fold(tensor.clone(), |tensor, &(axis, sign)| tensor.unpack_tril(axis, sign)),
        }
    }

    pub fn pack<'a>(&self, tensor: &Tensor<'a>) -> Result<Tensor<'a>> {
        let axes = match self {
            Self::S4 => &[(2, 1), (0, 1)][..],
            Self::S8 => &[(2, 1), (0, 1), (0, 1)],
            Self::Axes(axes) => axes,
        };
        axes.iter().try_fold(tensor.clone(), |tensor, &(axis, sign)| tensor.pack_tril(axis, sign))
    }
}

/// An operand's number, and what to unpack of it.
pub fn parse_unpacking(text: &str) -> std::result::Result<(usize, Pairs), String> {
    let parts =
        text.split_once('=').and_then(|(number, pairs)| Some((number.trim().parse().ok()?, pairs)));
    let (number, pairs) = parts.ok_or("write it like 0=s4, with the operand's number first")?;
    Ok((number, pairs.parse()?))
}
