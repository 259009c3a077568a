//! The header of a journal, which says what its units are of. It is stored as JSON.

use einstream_runtime::Journal;
use einstream_store::{Location, Site, fingerprint};
use einstream_tensor::{Error, OptionName, Result, message};
use serde::{Deserialize, Serialize};

use super::{Identity, Witness};
use crate::computation::Computation;
use crate::session::{Basis, BoundPlan};

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// A hash of the graph, the inputs' places and the output's options.
    pub job: u64,
    /// By source: a number that changes when it does.
    inputs: Vec<u64>,
    /// The same for the output's file, whose other arrays were copied.
    output: u64,
    pub basis: Basis,
    /// A hash of the plan and of einstream's version.
    plan: u64,
    #[serde(default)]
    witness: Witness,
}

impl Header {
    /// The header for a run of `bound` on the output at `site`.
    pub fn new(identity: &Identity, bound: &BoundPlan<'_>, site: &Site) -> Result<Self> {
        Ok(Self {
            witness: Witness::of(&bound.computation.arrays)?,
            job: identity.job,
            inputs: identity.inputs.clone(),
            output: site.content_stamp()?,
            basis: bound.platform.basis.clone(),
            plan: fingerprint(&(env!("CARGO_PKG_VERSION"), format!("{:?}", bound.plan))),
        })
    }

    /// The header of the unfinished run on the output at `site`, if there is one.
    pub fn read(site: &Site) -> Result<Option<Self>> {
        let text = site.read_journal()?.and_then(Journal::header_in);
        Ok(text.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    /// Whether the run that this describes can go on as the run of `result` that `new` describes.
    ///
    /// If only the output's file has changed, the job quietly starts afresh. Any other difference is an
    /// error: the user meant to resume something, and must decide.
    pub fn goes_on_as(
        &self,
        new: &Self,
        result: &Computation<'_>,
        output: &Location,
    ) -> Result<bool> {
        let Some(difference) = self.difference(new, result) else {
            return Ok(self.output == new.output);
        };
        Err(Error::request(message!(
            "cannot resume the unfinished run on {output}: {difference}; leave out ",
            OptionName::Resume,
            " to start afresh"
        )))
    }

    fn difference(&self, new: &Self, result: &Computation<'_>) -> Option<String> {
        if self.job != new.job {
            return Some("it had another expression, other operands or other options".into());
        }
        let mut stamps = self.inputs.iter().zip(&new.inputs);
        if let Some(changed) = stamps.position(|(before, now)| before != now) {
            return Some(match result.arrays[changed].location() {
                Some(location) => format!("{location} has changed since"),
                None => "an operand in memory has changed since".into(),
            });
        }
        if self.basis != new.basis || self.plan != new.plan {
            return Some("it was planned by another version of einstream".into());
        }
        if !self.witness.agrees_with(&new.witness) {
            return Some("an operand that is computed on demand has changed since".into());
        }
        None
    }
}
