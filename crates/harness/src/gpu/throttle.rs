//! Asks NVML, which comes with the driver, whether power or heat has lowered a GPU's clock.

use std::sync::OnceLock;

use nvml_wrapper::{Device, Nvml, bitmasks::device::ThrottleReasons, enum_wrappers::device::Clock};

use super::Target;

/// Each of these at least halves the clock.
const HARDWARE_SLOWDOWNS: ThrottleReasons = ThrottleReasons::HW_SLOWDOWN
    .union(ThrottleReasons::HW_THERMAL_SLOWDOWN)
    .union(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN);
/// A busy consumer card is at one of these most of the time, with its clock moving by a step or two. The remaining
/// reasons, such as an idle GPU or clocks that the user fixed, do not spoil a timing.
const SOFTWARE_CAPS: ThrottleReasons = ThrottleReasons::SW_POWER_CAP.union(ThrottleReasons::SW_THERMAL_SLOWDOWN);
/// A capped clock has dropped if it is below this share of the highest one read,
const SHARE_OF_HIGHEST_READ: f64 = 0.95;
/// or below this share of the card's maximum, which catches a card that was slow from the start.
const SHARE_OF_MAXIMUM: f64 = 0.65;
/// A drop in fewer of the readings than this does not move a median.
const SHARE_OF_READINGS: f64 = 0.1;

struct Reading {
    reasons: ThrottleReasons,
    /// Of the multiprocessors. Absent if NVML cannot tell.
    megahertz: Option<u32>,
}

/// Readings of one GPU's clock during one timing.
pub struct Throttle {
    device: Device<'static>,
    readings: Vec<Reading>,
}

impl Throttle {
    /// None where NVML is missing or cannot tell.
    pub fn of(target: Target) -> Option<Self> {
        static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
        // NVML numbers devices in its own way, and ignores CUDA_VISIBLE_DEVICES.
        let bus_id = target.bus_id().ok()?;
        let library = if let Target::Gpu(_) = target { "libnvidia-ml.so.1" } else { "libcuda.so" };
        let nvml = NVML.get_or_init(|| Nvml::builder().lib_path(library.as_ref()).init().ok()).as_ref()?;
        let device = nvml.device_by_pci_bus_id(bus_id).ok()?;
        device.current_throttle_reasons().ok().map(|_| Self { device, readings: Vec::new() })
    }

    pub fn take_reading(&mut self) {
        let megahertz = self.device.clock_info(Clock::SM).ok();
        self.readings.extend(self.device.current_throttle_reasons().map(|reasons| Reading { reasons, megahertz }));
    }

    pub fn clock_dropped(&self) -> bool {
        clock_dropped(&self.readings, self.device.max_clock_info(Clock::SM).ok())
    }
}

fn clock_dropped(readings: &[Reading], maximum_megahertz: Option<u32>) -> bool {
    let highest = readings.iter().filter_map(|reading| reading.megahertz).max();
    let share_of = |megahertz: Option<u32>, share: f64| share * f64::from(megahertz.unwrap_or(0));
    let floor = share_of(highest, SHARE_OF_HIGHEST_READ).max(share_of(maximum_megahertz, SHARE_OF_MAXIMUM));
    let is_low = |reading: &&Reading| {
        let may_be_low = reading.megahertz.is_none_or(|megahertz| f64::from(megahertz) < floor);
        reading.reasons.intersects(HARDWARE_SLOWDOWNS) || (reading.reasons.intersects(SOFTWARE_CAPS) && may_be_low)
    };
    let low = readings.iter().filter(is_low).count();
    low > 0 && low as f64 >= SHARE_OF_READINGS * readings.len() as f64
}

#[cfg(test)]
mod tests {
    use super::{Reading, ThrottleReasons, clock_dropped};

    const FREE: ThrottleReasons = ThrottleReasons::empty();
    const CAPPED: ThrottleReasons = ThrottleReasons::SW_POWER_CAP;

    /// Each stretch is a count, its reasons and its clock, on a card whose maximum is 2,100 MHz.
    fn dropped(stretches: &[(usize, ThrottleReasons, u32)]) -> bool {
        let expand =
            |&(count, reasons, clock)| (0..count).map(move |_: usize| Reading { reasons, megahertz: Some(clock) });
        clock_dropped(&stretches.iter().flat_map(expand).collect::<Vec<_>>(), Some(2100))
    }

    #[test]
    fn a_power_cap_that_leaves_the_clock_alone_is_not_flagged() {
        assert!(!dropped(&[]));
        assert!(!dropped(&[(10, FREE, 1905), (40, CAPPED, 1875)]));
        assert!(!dropped(&[(49, FREE, 1905), (1, CAPPED, 1500)]), "one reading does not move a median");
        assert!(!dropped(&[(10, ThrottleReasons::GPU_IDLE, 210), (10, FREE, 1905)]));
    }

    #[test]
    fn a_real_drop_is_flagged() {
        assert!(dropped(&[(30, FREE, 1905), (20, CAPPED, 1700)]));
        assert!(dropped(&[(50, CAPPED, 1100)]), "it was slow from the start");
        assert!(dropped(&[(40, FREE, 1905), (10, ThrottleReasons::HW_THERMAL_SLOWDOWN, 1905)]));
        assert!(
            clock_dropped(&[Reading { reasons: CAPPED, megahertz: None }], None),
            "an unknown clock is not trusted"
        );
    }
}
