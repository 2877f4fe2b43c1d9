//! What this machine is called in results and in tuning logs.

pub fn cpu_name() -> String {
    let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = text.lines().find(|line| line.starts_with("model name")).and_then(|line| line.split_once(':'));
    field.map_or("unknown CPU", |(_, name)| name.trim()).into()
}
