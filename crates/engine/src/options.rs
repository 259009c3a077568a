//! The options of a job, declared once for all front ends.
//!
//! The Rust builder and the command fill in the fields. Python's keywords are deserialized into them,
//! and the configuration holds its defaults in the same struct.

use std::collections::BTreeMap;
use std::path::PathBuf;

use einstream_store::{Attribute, Compression, Labels, WriteOptions};
use einstream_tensor::{Error, OptionName, Order, Precision, Result, message};
use serde::{Deserialize, Serialize};

/// How a job is to be done. `None` leaves an option to the configuration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The budget: the most bytes that the job may allocate.
    pub memory: Option<usize>,
    /// The most compute threads.
    pub threads: Option<usize>,
    /// The name of a back end, or several with commas between.
    pub backend: Option<String>,
    /// Whether the shares of several back ends follow their speeds during the run.
    pub rebalance: Option<bool>,
    /// The folder for tensors that are spilled.
    #[serde(serialize_with = "text::from_path")]
    pub scratch: Option<PathBuf>,
    /// Whether no tensor may be spilled. What does not fit is then computed again, or the job is refused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub forbids_scratch: bool,

    /// The arithmetic that products are forced to use.
    #[serde(serialize_with = "text::from_precision", deserialize_with = "text::parsed")]
    pub precision: Option<Precision>,
    /// The relative part of the [`Tolerance`].
    pub rtol: Option<f64>,
    /// The absolute part of the [`Tolerance`].
    pub atol: Option<f64>,

    /// Whether to take up an unfinished run of the same job.
    pub resume: bool,
    /// Whether an array at the output may be replaced.
    pub overwrite: bool,
    /// The order in which the result's elements are stored.
    #[serde(serialize_with = "text::from_order", deserialize_with = "text::to_order")]
    pub order: Order,
    /// The shape of the chunks in which a file stores the result.
    pub chunks: Option<Vec<usize>>,
    /// The shape of the shards in which Zarr gathers those chunks, each in one file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard_shape: Option<Vec<usize>>,
    /// How those chunks are compressed.
    #[serde(serialize_with = "text::from_compression", deserialize_with = "text::parsed")]
    pub compress: Option<Compression>,
    /// Chunks whose Frobenius norm is under this are left out, and read as zeros.
    pub drop_below: Option<f64>,
    /// The names of the result's axes, in Zarr or netCDF-4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dims: Option<Vec<String>>,
    /// Its attributes there.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attrs: BTreeMap<String, Attribute>,
    /// Whether the output is an array that another program has just made, and that keeps its metadata. The
    /// result is the numbers to store in it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fills_array: bool,
}

impl Options {
    /// These options, with the precision and the tolerance that they leave open taken from `defaults`.
    ///
    /// The other defaults apply to every session. These three apply only to a job that a user asks
    /// for, and never to one that einstream makes for itself, such as a self-check.
    #[must_use]
    pub fn with_accuracy_of(self, defaults: &Self) -> Self {
        Self {
            precision: self.precision.or(defaults.precision),
            rtol: self.rtol.or(defaults.rtol),
            atol: self.atol.or(defaults.atol),
            ..self
        }
    }

    /// The same options, for plain arithmetic with no check.
    #[must_use]
    pub fn without_accuracy(&self) -> Self {
        Self { precision: None, rtol: None, atol: None, ..self.clone() }
    }

    /// The error that the user accepts, if either part of it is given.
    pub fn tolerance(&self) -> Option<Tolerance> {
        if self.rtol.is_none() && self.atol.is_none() {
            return None;
        }
        Some(Tolerance { rtol: self.rtol.unwrap_or(0.0), atol: self.atol.unwrap_or(0.0) })
    }

    /// How a result in a file is to be stored.
    pub fn write_options(&self) -> WriteOptions {
        WriteOptions {
            overwrite: self.overwrite,
            chunks: self.chunks.clone(),
            shard_shape: self.shard_shape.clone(),
            compression: self.compress,
            order: self.order,
            drop_below: self.drop_below,
            labels: Labels { dimensions: self.dims.clone(), attributes: self.attrs.clone() },
            updates: self.fills_array,
            is_raw: self.fills_array,
            ..WriteOptions::default()
        }
    }

    /// An error if an option is given that only a result in a file can have.
    pub(crate) fn check_suits_memory(&self) -> Result<()> {
        if self.drop_below.is_some() {
            return Err(Error::request(message!(
                OptionName::DropBelow,
                " needs an output file in chunks"
            )));
        }
        if self.chunks.is_some() || self.shard_shape.is_some() || self.compress.is_some() {
            return Err(Error::request("chunks and compression need an output file"));
        }
        if self.dims.is_some() || !self.attrs.is_empty() {
            return Err(Error::request("dimensions and attributes need an output file"));
        }
        if self.resume {
            return Err(Error::request(message!(OptionName::Resume, " needs an output file")));
        }
        Ok(())
    }
}

/// The error that a user accepts: ‖result − exact‖ ≤ `atol` + `rtol`·‖exact‖, in the Frobenius norm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    /// The relative part.
    pub rtol: f64,
    /// The absolute part.
    pub atol: f64,
}

impl Tolerance {
    /// The same tolerance, or an error if a part is negative or not finite.
    pub fn check(self) -> Result<Self> {
        for (option, value) in [(OptionName::Rtol, self.rtol), (OptionName::Atol, self.atol)] {
            if !(value >= 0.0 && value.is_finite()) {
                let refusal =
                    message!(option, " must be a number that is not negative, not {value}");
                return Err(Error::request(refusal));
            }
        }
        Ok(self)
    }

    /// The largest error with which a result of this `norm` is certain to be good enough. The exact
    /// result may be shorter by that error.
    pub fn allowed(self, norm: f64) -> f64 {
        ((self.atol + self.rtol * norm) / (1.0 + self.rtol)).max(self.atol)
    }
}

/// Options that are written as their names. Their types are public, and serde is no part of that.
mod text {
    use std::str::FromStr;

    use serde::de::Error as _;
    use serde::{Deserializer, Serializer};

    use super::*;

    type Written<S> = std::result::Result<<S as Serializer>::Ok, <S as Serializer>::Error>;
    type Read<'de, D, T> = std::result::Result<T, <D as Deserializer<'de>>::Error>;

    pub fn parsed<'de, D, T>(deserializer: D) -> Read<'de, D, Option<T>>
    where
        D: Deserializer<'de>,
        T: FromStr<Err = Error>,
    {
        let name = Option::<String>::deserialize(deserializer)?;
        name.map(|name| name.parse().map_err(D::Error::custom)).transpose()
    }

    pub fn to_order<'de, D: Deserializer<'de>>(deserializer: D) -> Read<'de, D, Order> {
        match String::deserialize(deserializer)?.as_str() {
            "C" => Ok(Order::RowMajor),
            "F" => Ok(Order::ColumnMajor),
            other => Err(D::Error::custom(format!("order must be 'C' or 'F', not '{other}'"))),
        }
    }

    pub fn from_order<S: Serializer>(order: &Order, serializer: S) -> Written<S> {
        serializer.serialize_str(if *order == Order::ColumnMajor { "F" } else { "C" })
    }

    pub fn from_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Written<S> {
        path.as_ref().map(|path| path.display().to_string()).serialize(serializer)
    }

    pub fn from_precision<S: Serializer>(rung: &Option<Precision>, serializer: S) -> Written<S> {
        rung.map(Precision::name).serialize(serializer)
    }

    pub fn from_compression<S: Serializer>(
        codec: &Option<Compression>,
        serializer: S,
    ) -> Written<S> {
        codec.map(|codec| format!("{codec:?}").to_lowercase()).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_are_read_and_written_by_name() {
        let given = json!({
            "memory": 1024, "threads": 3, "backend": "scalar", "rebalance": true, "scratch": "spill",
            "precision": "bf16", "rtol": 0.5, "atol": null, "resume": true, "overwrite": false,
            "order": "F", "chunks": [2, 3], "compress": "zstd", "drop_below": 0.25,
        });
        let options: Options = serde_json::from_value(given.clone()).unwrap();
        assert_eq!(options.precision, Some(Precision::BF16));
        assert_eq!(options.order, Order::ColumnMajor);
        assert_eq!(options.compress, Some(Compression::Zstd));
        assert_eq!(json!(options), given);
    }

    #[test]
    fn a_name_that_is_not_known_is_refused() {
        assert!(serde_json::from_value::<Options>(json!({ "memmory": 1 })).is_err());
        let error = serde_json::from_value::<Options>(json!({ "precision": "f63" })).unwrap_err();
        assert!(error.to_string().contains("unknown precision 'f63'"));
    }
}
