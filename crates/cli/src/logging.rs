//! The engine's messages, on standard error.

use std::io::Write;

use log::{Level, Log, Metadata, Record};

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("einstream")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let level = if record.level() == Level::Warn {
                "warning".into()
            } else {
                record.level().as_str().to_lowercase()
            };
            _ = writeln!(
                std::io::stderr(),
                "{level}: {}",
                crate::output::plain(&record.args().to_string())
            );
        }
    }

    fn flush(&self) {}
}

/// Shows warnings from now on.
pub fn start() {
    _ = log::set_logger(&StandardError);
    log::set_max_level(log::LevelFilter::Warn);
}
