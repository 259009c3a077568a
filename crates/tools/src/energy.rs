//! Energy: from the hardware's counters where they can be read, and else estimated.

use std::path::{Path, PathBuf};

use cpu_time::ProcessTime;
use nvml_wrapper::Nvml;

/// What a busy core is taken to draw, with its share of the caches and the memory.
const WATTS_PER_CORE: f64 = 10.0;

/// A counter of microjoules, and where it wraps.
struct Counter(PathBuf, f64);

/// Adds up the energy that is used while it is read now and then.
pub struct Meter {
    packages: Vec<Counter>,
    gpus: Option<Nvml>,
    last: Vec<f64>,
    joules: f64,
}

fn number_in(path: &Path) -> Option<f64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Meter {
    /// Starts at zero. GPUs count only if `backend` names one, since they draw power when idle too.
    pub fn start(backend: &str) -> Self {
        let with_gpus = backend.contains("cuda") || backend.contains("wgpu");
        Self::on(Path::new("/sys/class/powercap"), with_gpus.then(Nvml::init).and_then(Result::ok))
    }

    fn on(powercap: &Path, gpus: Option<Nvml>) -> Self {
        let package = |zone: PathBuf| {
            let is_package =
                std::fs::read_to_string(zone.join("name")).ok()?.starts_with("package");
            let is_rapl = zone.file_name()?.to_str()?.starts_with("intel-rapl:");
            number_in(&zone.join("energy_uj")).filter(|_| is_package && is_rapl)?;
            Some(Counter(zone.join("energy_uj"), number_in(&zone.join("max_energy_range_uj"))?))
        };
        let zones = powercap.read_dir().into_iter().flatten().flatten();
        let mut meter = Self {
            packages: zones.filter_map(|zone| package(zone.path())).collect(),
            gpus,
            last: Vec::new(),
            joules: 0.0,
        };
        meter.last =
            meter.packages.iter().map(|Counter(path, _)| number_in(path).unwrap_or(0.0)).collect();
        meter.joules = -meter.unwrapped();
        meter
    }

    /// The joules on the counters that never wrap.
    fn unwrapped(&self) -> f64 {
        let of_gpus = |nvml: &Nvml| -> u64 {
            let devices = (0..nvml.device_count().unwrap_or(0))
                .filter_map(|at| nvml.device_by_index(at).ok());
            devices.filter_map(|device| device.total_energy_consumption().ok()).sum()
        };
        let estimate = self
            .packages
            .is_empty()
            .then(|| WATTS_PER_CORE * ProcessTime::now().as_duration().as_secs_f64());
        estimate.unwrap_or(0.0) + self.gpus.as_ref().map_or(0, of_gpus) as f64 / 1e3
    }

    /// The energy so far. It must be read every few minutes, or a counter may wrap twice.
    pub fn joules(&mut self) -> f64 {
        for (Counter(path, range), last) in self.packages.iter().zip(&mut self.last) {
            let now = number_in(path).unwrap_or(*last);
            self.joules += (now - std::mem::replace(last, now)).rem_euclid(*range) / 1e6;
        }
        self.joules + self.unwrapped()
    }

    /// Where the figures come from, to be shown with them.
    pub fn source(&self) -> &'static str {
        match (self.packages.is_empty(), self.gpus.is_some()) {
            (false, false) => "measured by RAPL",
            (false, true) => "measured by RAPL and NVML",
            (true, false) => "estimated from CPU time",
            (true, true) => "estimated from CPU time, with GPUs measured by NVML",
        }
    }
}

#[cfg(unix)]
#[test]
fn packages_are_added_up_across_a_wrap() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Meter::on(folder.path(), None).source().starts_with("estimated"));
    let set = |zone: &str, name: &str, microjoules: &str| {
        let zone = folder.path().join(zone);
        std::fs::create_dir_all(&zone).unwrap();
        for (file, text) in
            [("name", name), ("energy_uj", microjoules), ("max_energy_range_uj", "9000000")]
        {
            std::fs::write(zone.join(file), text).unwrap();
        }
    };
    let all = |counts: [&str; 3]| {
        set("intel-rapl:0", "package-0", counts[0]);
        set("intel-rapl:0:0", "core", counts[1]);
        set("intel-rapl:1", "package-1", counts[2]);
    };
    all(["1000000", "0", "8000000"]);
    let mut meter = Meter::on(folder.path(), None);
    all(["1500000", "400000", "1000000"]);
    assert_eq!((meter.joules(), meter.source()), (2.5, "measured by RAPL"));
}
