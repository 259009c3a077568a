//! The page of a run.

use std::collections::BTreeMap;
use std::time::Instant;

use einstream_backend::exercise;
use einstream_engine::{Forecast, PlannedJob, Report};
use einstream_plan::Machine;
use einstream_runtime::{MemorySample, Timeline};
use einstream_tensor::{Precision, format_shape, format_size};
use serde_json::{Value, json};

use super::trace::lane;
use crate::page::{Page, label, roof};

/// The most steps that are shown: the longest.
const MAX_STEPS: usize = 20;

/// The most spans that are drawn. Each takes some 600 bytes while the page is made; the trace has more.
const MAX_SPANS: usize = 2000;

const MIB: f64 = (1 << 20) as f64;

/// What is known of a run before it starts.
pub struct Run<'a> {
    pub forecast: Forecast,
    machine: Machine,
    array_bytes: f64,
    listing: String,
    timeline: &'a Timeline,
}

/// Joules, and where that figure comes from.
type Energy = (f64, &'static str);

impl<'a> Run<'a> {
    pub fn of(plan: &PlannedJob<'_>, timeline: &'a Timeline) -> Self {
        Self {
            forecast: plan.forecast(),
            machine: plan.machine().clone(),
            array_bytes: plan.array_bytes(),
            listing: plan.to_string(),
            timeline,
        }
    }

    /// The page without what only a report tells.
    pub fn unfinished(&self, verdict: &str, is_live: bool, (joules, source): Energy) -> Page {
        let Forecast { shape, dtype, backend, threads, memory, .. } = &self.forecast;
        let now = self.timeline.seconds();
        let mut recording = self.timeline.recording().clone();
        recording.coarsen(MAX_SPANS);
        let mut page = Page {
            title: format!("einstream: a result of {} {dtype}", format_shape(shape)),
            verdict: verdict.into(),
            facts: vec![
                ("time", format!("{now:.2} s")),
                ("predicted", format!("{:.2} s", self.forecast.seconds)),
                ("back end", format!("{backend}, {threads} threads")),
                ("energy", format!("{joules:.1} J, {source}")),
            ],
            listing: self.listing.clone(),
            is_live,
            ..Page::default()
        };
        // One line for each activity, broken between its spans.
        let mut lines: BTreeMap<_, (Vec<Option<f32>>, Vec<String>)> = BTreeMap::new();
        for (track, spans) in &recording.spans {
            let (times, lanes) = lines.entry(track.activity).or_default();
            times.extend(
                spans
                    .iter()
                    .flat_map(|span| [Some(span.start as f32), Some(span.end as f32), None]),
            );
            lanes.resize(times.len(), lane(track));
        }
        let line = |(activity, (x, y))| {
            let colour = ["#2b6cb0", "#d64545", "#3a9a63", "#d9902a"][activity as usize];
            json!({ "name": format!("{activity:?}"), "mode": "lines", "line": { "width": 16, "color": colour, "simplify": false }, "x": x, "y": y })
        };
        page.add(
            "Timeline",
            lines.into_iter().map(line).collect(),
            [("seconds", "linear"), ("", "category")],
        );
        // The last sample lasts until now.
        let last = recording.memory.last().map(|&last| MemorySample { seconds: now, ..last });
        let samples = recording.memory.iter().copied().chain(last);
        let (x, y): (Vec<f64>, Vec<f64>) =
            samples.map(|sample| (sample.seconds, sample.bytes as f64 / MIB)).unzip();
        let budget = *memory as f64 / MIB;
        let memory = vec![
            json!({ "name": "held", "mode": "lines", "fill": "tozeroy", "line": { "shape": "hv" }, "x": x, "y": y }),
            json!({ "name": "budget", "mode": "lines", "line": { "dash": "dash" }, "x": [0.0, now], "y": [budget, budget] }),
        ];
        page.add("Memory", memory, [("seconds", "linear"), ("MiB", "linear")]);
        page
    }

    fn roofline(&self, report: &Report) -> Vec<Value> {
        let start = Instant::now();
        let threads = report.threads as f64;
        let flops = exercise(&report.backend, 5_000_000);
        let rungs = report.steps.iter().filter_map(|step| step.precision.parse::<Precision>().ok());
        let rung = rungs
            .max_by_key(|&rung| self.machine.rung_percents[rung as usize])
            .unwrap_or(Precision::F64);
        let peak = threads * flops / start.elapsed().as_secs_f64()
            * f64::from(self.machine.rung_percents[rung as usize])
            / 100.0;
        let mut data = vec![roof(
            &format!("{rung}, memory"),
            peak,
            threads * self.machine.memory_bytes_per_second as f64,
        )];
        let mut bytes = (report.bytes_read + report.bytes_written) as f64;
        if bytes > 0.0 {
            data.push(roof(
                &format!("{rung}, storage"),
                peak,
                self.machine.disk_bytes_per_second as f64,
            ));
        } else {
            bytes = self.array_bytes;
        }
        let x = report.flops / bytes;
        let y = report.flops / report.seconds / 1e9;
        data.push(json!({ "name": "this run", "mode": "markers", "marker": { "size": 13 }, "x": [x], "y": [y] }));
        data
    }

    pub fn finished(
        &self,
        report: &Report,
        energy @ (joules, source): Energy,
        verdict: String,
    ) -> Page {
        let mut page = self.unfinished(&verdict, false, energy);
        let size = |bytes: u64| format_size(bytes as f64);
        page.facts.extend([
            ("read", size(report.bytes_read)),
            ("written", size(report.bytes_written)),
            ("peak memory", size(report.peak_memory)),
        ]);
        if report.requests > 0 {
            page.facts.extend([
                ("requests", report.requests.to_string()),
                ("downloaded", size(report.bytes_downloaded)),
                ("uploaded", size(report.bytes_uploaded)),
            ]);
        }
        page.facts
            .extend(report.error_estimate.map(|error| ("relative error", format!("{error:.1e}"))));
        page.facts.extend(
            report.warning.iter().chain(&report.fallbacks).map(|text| ("warning", text.clone())),
        );
        page.add_roofline(self.roofline(report));

        let mut steps: Vec<_> = report
            .steps
            .iter()
            .enumerate()
            .map(|(at, step)| (at + 1, step, step.seconds.unwrap_or(0.0)))
            .collect();
        steps.sort_by(|a, b| b.2.total_cmp(&a.2));
        steps.truncate(MAX_STEPS);
        steps.sort_by_key(|&(number, ..)| number);
        let heading = [
            "step",
            "precision",
            "time",
            "GFLOP/s",
            &format!("energy, by share of time ({source})"),
        ];
        page.table.push(heading.map(String::from).into());
        let mut names = Vec::new();
        let mut times = Vec::new();
        for (number, step, seconds) in steps {
            let name = format!("{number}. {}", step.expr);
            let rate = step.flops / seconds.max(1e-9) / 1e9;
            names.push(label(&name.chars().take(32).collect::<String>()));
            times.push(seconds);
            let energy = format!("{:.2} J", joules * seconds / report.seconds);
            page.table.push(vec![
                name,
                step.precision.into(),
                format!("{seconds:.3} s"),
                format!("{rate:.1}"),
                energy,
            ]);
        }
        names.push("waiting for I/O".into());
        times.push(report.wait_seconds);
        page.add(
            "Time by step",
            vec![json!({ "type": "bar", "orientation": "h", "x": times, "y": names })],
            [("seconds", "linear"), ("", "category")],
        );
        page
    }
}
