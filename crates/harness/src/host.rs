//! What this machine is called in results and in tuning logs.

use procfs::{CpuInfo, Current};

pub fn cpu_name() -> String {
    let name = CpuInfo::current().ok().and_then(|info| info.model_name(0).map(String::from));
    name.unwrap_or("unknown CPU".into())
}
