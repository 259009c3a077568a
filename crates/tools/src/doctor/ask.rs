//! Asking another program.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// A broken driver can make its tools wait for ever.
const PATIENCE: Duration = Duration::from_secs(30);

/// What `program` prints, or else the last line of its complaint.
pub fn output_of(program: &OsStr, arguments: &[&str]) -> Result<String, String> {
    let run = || -> std::io::Result<_> {
        let start = Instant::now();
        let [output, errors] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?);
        let mut child = command.spawn()?;
        while child.try_wait()?.is_none() && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(5));
        }
        _ = child.kill();
        let succeeded = child.wait()?.success();
        let mut text = String::new();
        let mut file = if succeeded { output } else { errors };
        file.rewind().and_then(|()| file.read_to_string(&mut text))?;
        Ok(if succeeded {
            Ok(text)
        } else {
            Err(text.lines().last().unwrap_or("it gave no answer").into())
        })
    };
    run().unwrap_or_else(|cause| Err(format!("cannot run {}: {cause}", program.display())))
}
