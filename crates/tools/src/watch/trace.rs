//! A recording in the Trace Event format, which Perfetto opens.

use std::collections::BTreeMap;
use std::io::{self, Write};

use einstream_runtime::{Activity, MemorySample, Recording, Span, Track};
use serde_json::json;

/// The line that a track is drawn on.
pub fn lane(track: &Track) -> String {
    match track.activity {
        Activity::Compute => format!("compute {}", track.thread),
        Activity::Wait => "waiting for I/O".into(),
        Activity::Read | Activity::Write => format!("I/O {}", track.thread),
    }
}

pub fn write(recording: &Recording, file: &mut dyn Write) -> io::Result<()> {
    let mut lanes = BTreeMap::new();
    let process =
        json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": "einstream" } });
    write!(file, "{{\"schema\": 1, \"traceEvents\": [\n{process}")?;
    for (track, spans) in &recording.spans {
        let next_lane = lanes.len() + 1;
        let thread = *lanes.entry(lane(track)).or_insert(next_lane);
        let category = format!("{:?}", track.activity).to_lowercase();
        let name = if track.step.is_empty() { &category } else { &track.step };
        for Span { start, end } in spans {
            let span = json!({ "ph": "X", "pid": 1, "tid": thread, "cat": category, "name": name, "ts": 1e6 * start, "dur": 1e6 * (end - start) });
            write!(file, ",\n{span}")?;
        }
    }
    for (name, thread) in lanes {
        write!(
            file,
            ",\n{}",
            json!({ "ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": { "name": name } })
        )?;
    }
    for MemorySample { seconds, bytes } in &recording.memory {
        write!(
            file,
            ",\n{}",
            json!({ "ph": "C", "pid": 1, "name": "memory", "ts": 1e6 * seconds, "args": { "bytes": bytes } })
        )?;
    }
    writeln!(file, "\n]}}")
}
