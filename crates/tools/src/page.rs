//! One self-contained page with Plotly figures, which works offline.

use std::path::Path;

use einstream_tensor::{Error, Result};
use serde_json::{Value, json};

use crate::files::replace_file;

/// What a page shows. All of its text is set as text, and never as markup.
#[derive(Default, serde::Serialize)]
pub struct Page {
    pub(crate) title: String,
    /// The finding, in a sentence.
    pub(crate) verdict: String,
    pub(crate) facts: Vec<(&'static str, String)>,
    pub(crate) figures: Vec<Value>,
    /// The first row is the heading.
    pub(crate) table: Vec<Vec<String>>,
    pub(crate) listing: String,
    /// Whether the page reloads itself.
    pub(crate) is_live: bool,
}

/// Text for a figure, in which Plotly would obey some tags.
pub(crate) fn label(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The limit that a peak rate and a bandwidth set, as a line.
pub(crate) fn roof(name: &str, flops_per_second: f64, bytes_per_second: f64) -> Value {
    let intensities = [0.03, flops_per_second / bytes_per_second, 1e4];
    let rates =
        intensities.map(|intensity| flops_per_second.min(intensity * bytes_per_second) / 1e9);
    json!({ "name": name, "mode": "lines", "x": intensities, "y": rates })
}

impl Page {
    /// Adds a figure. Each axis has a title, and one of Plotly's types.
    pub(crate) fn add(&mut self, title: &str, data: Vec<Value>, axes: [(&str, &str); 2]) {
        let [x, y] = axes.map(|(title, kind)| json!({ "title": { "text": title }, "type": kind, "automargin": true, "rangemode": "tozero" }));
        self.figures
            .push(json!({ "title": title, "data": data, "layout": { "xaxis": x, "yaxis": y } }));
    }

    pub(crate) fn add_roofline(&mut self, data: Vec<Value>) {
        self.add("Roofline", data, [("flops per byte", "log"), ("GFLOP/s", "log")]);
    }

    /// Writes the page to `path`.
    pub fn write(&self, path: &Path) -> Result<()> {
        // Without `<`, nothing in the data can end its script.
        let data = serde_json::to_string(self).map_err(Error::caused_by)?.replace('<', "\\u003c");
        let mut around = include_str!("../assets/page.html").split("/*here*/");
        let parts = [include_str!("../assets/plotly-basic.min.js"), &data, ""];
        replace_file(path, |file| {
            parts
                .iter()
                .try_for_each(|part| write!(file, "{}{part}", around.next().unwrap_or_default()))
        })
    }
}
