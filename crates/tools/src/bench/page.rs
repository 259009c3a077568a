//! Benchmarks and their history as a page.

use serde_json::json;

use super::Results;
use crate::page::{Page, label, roof};

/// The page for `runs`, of which the last is the present one.
pub fn page(runs: &[Results]) -> Page {
    let Some(last) = runs.last() else { return Page::default() };
    let worst = last.cases.iter().min_by(|a, b| a.roofline_share.total_cmp(&b.roofline_share));
    let mut page = Page {
        title: format!("einstream {} on {}", last.version, last.cpu),
        verdict: worst.map_or_else(String::new, |case| {
            format!(
                "Furthest from the roofline is {}, at {:.0}% of it.",
                case.name,
                100.0 * case.roofline_share
            )
        }),
        facts: vec![("threads", last.threads.to_string()), ("back end", last.backend.clone())],
        table: vec![
            ["case", "median", "predicted", "GFLOP/s", "of the roofline"].map(String::from).into(),
        ],
        ..Page::default()
    };
    let super::Roofline { flops_per_second, bytes_per_second } = last.machine;
    let mut points = vec![
        roof("f64", flops_per_second, bytes_per_second),
        roof("f32", 2.0 * flops_per_second, bytes_per_second),
    ];
    let mut history = Vec::new();
    for case in &last.cases {
        let rate = case.flops / case.seconds / 1e9;
        let time = |seconds: f64| format!("{:.1} ms", 1e3 * seconds);
        let predicted = case.predicted_seconds.map(time).unwrap_or_default();
        page.table.push(vec![
            case.name.clone(),
            time(case.seconds),
            predicted,
            format!("{rate:.1}"),
            format!("{:.0}%", 100.0 * case.roofline_share),
        ]);
        if let Some(bytes) = case.bytes.filter(|_| case.flops > 0.0) {
            points.push(json!({ "name": label(&case.name), "mode": "markers", "marker": { "size": 11 }, "x": [case.flops / bytes], "y": [rate] }));
        }
        let times = runs.iter().map(|run| {
            Some(1e3 * run.cases.iter().find(|earlier| earlier.name == case.name)?.seconds)
        });
        let names =
            runs.iter().enumerate().map(|(at, run)| label(&format!("{}: {}", at + 1, run.version)));
        history.push(json!({ "name": label(&case.name), "mode": "lines+markers", "x": names.collect::<Vec<_>>(), "y": times.collect::<Vec<_>>() }));
    }
    page.add_roofline(points);
    page.add("History", history, [("run and version", "category"), ("milliseconds", "log")]);
    page
}
