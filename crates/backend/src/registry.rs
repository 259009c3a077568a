//! The back ends that can run on this machine.

use std::sync::Arc;

use einstream_kernels::InstructionSet;
use einstream_tensor::{Error, Result};

use crate::Backend;
use crate::cpu::Cpu;

/// Every back end that can run here, fastest first.
pub fn available() -> impl Iterator<Item = Arc<dyn Backend>> {
    InstructionSet::available().iter().map(|&set| Arc::new(Cpu(set)) as Arc<dyn Backend>)
}

/// The back end called `name`, or the fastest.
pub fn select(name: Option<&str>) -> Result<Arc<dyn Backend>> {
    let is_wanted = |found: &str| name.is_none_or(|name| name.eq_ignore_ascii_case(found));
    available().find(|backend| is_wanted(backend.name())).ok_or_else(|| {
        let names: Vec<_> = available().map(|backend| backend.name().to_owned()).collect();
        Error::request(format!(
            "there is no back end '{}' on this machine; choose one of {}",
            name.unwrap_or_default(),
            names.join(", ")
        ))
    })
}
