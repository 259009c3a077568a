//! The accelerators that the system knows of, whether or not a back end drives them.

use std::path::Path;

use super::ask::output_of;

/// Linux's classes of devices: the folder, what its entries begin with, and what they are.
const CLASSES: [(&str, &str, &str); 3] =
    [("drm", "renderD", "GPU"), ("accel", "accel", "NPU or TPU"), ("fpga_manager", "fpga", "FPGA")];

/// A line for each, and the newest CUDA that NVIDIA's driver runs.
pub fn find() -> (Vec<String>, Option<String>) {
    let nvidia =
        |arguments: &[&str]| output_of("nvidia-smi".as_ref(), arguments).unwrap_or_default();
    let mut found: Vec<String> = nvidia(&["-L"])
        .lines()
        .map(|line| line.split(" (UUID").next().unwrap_or(line).into())
        .collect();
    for (class, prefix, kind) in CLASSES {
        for entry in Path::new("/sys/class").join(class).read_dir().into_iter().flatten().flatten()
        {
            let name = entry.file_name();
            let driver = entry.path().join("device/driver").read_link().unwrap_or_default();
            let driver = driver.file_name().unwrap_or("no".as_ref()).display();
            found.extend(
                name.to_string_lossy()
                    .starts_with(prefix)
                    .then(|| format!("{kind} {}, {driver} driver", name.display())),
            );
        }
    }
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        found.push("GPU of Apple silicon".into());
    }
    let summary = nvidia(&[]);
    let cuda =
        summary.split_once("CUDA Version:").and_then(|(_, rest)| rest.split_whitespace().next());
    (found, cuda.map(String::from))
}
