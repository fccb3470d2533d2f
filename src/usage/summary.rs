//! What a stretch of readings comes to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::memory::size;
use super::reading::Reading;

/// Nearest-rank percentiles: each is one of the values.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Percentiles<T> {
    /// The median.
    pub p50: T,
    /// The 90th.
    pub p90: T,
    /// The 99th.
    pub p99: T,
    /// The largest value.
    pub max: T,
}

impl<T: Copy> Percentiles<T> {
    fn of(
        values: impl Iterator<Item = T>,
        order: fn(&T, &T) -> std::cmp::Ordering,
    ) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_unstable_by(order);
        let max = *values.last()?;
        let [p50, p90, p99] = [50, 90, 99].map(|p| values[(p * values.len()).div_ceil(100) - 1]);
        Some(Self { p50, p90, p99, max })
    }
}

/// A process tree's usage during a [`Window`](super::Window). It displays as one line.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many readings it rests on.
    pub readings: usize,
    /// The time from the first to the last.
    pub seconds: f64,
    /// Resident memory, in bytes.
    pub memory: Option<Percentiles<u64>>,
    /// How many cores were busy.
    pub cores_busy: Option<Percentiles<f64>>,
    /// The CPU seconds from the first reading to the last.
    pub cpu_s: Option<f64>,
    /// The CPU seconds for each unit of work, if there was any.
    pub cpu_s_per_unit: Option<f64>,
    /// The most memory on all GPUs together, in bytes.
    pub gpu_memory: Option<u64>,
}

impl Summary {
    pub(super) fn of(readings: &[Reading], units: f64) -> Self {
        let ends = readings.first().zip(readings.last());
        let counts = || readings.iter().filter_map(|reading| reading.cpu_s);
        let cpu_s = counts()
            .next()
            .zip(counts().next_back())
            .map(|(first, last)| last - first);
        // The first reading's rate is that of the time before the window.
        let rates = readings
            .iter()
            .skip(1)
            .filter_map(|reading| reading.cores_busy);
        let on_gpus = |reading: &Reading| {
            reading
                .gpus
                .iter()
                .flatten()
                .filter_map(|gpu| gpu.memory)
                .reduce(u64::saturating_add)
        };
        Self {
            readings: readings.len(),
            seconds: ends.map_or(0, |(first, last)| last.time_ms - first.time_ms) as f64 / 1000.0,
            memory: Percentiles::of(
                readings.iter().filter_map(|reading| reading.memory),
                u64::cmp,
            ),
            cores_busy: Percentiles::of(rates, f64::total_cmp),
            cpu_s,
            cpu_s_per_unit: cpu_s.filter(|_| units > 0.0).map(|cpu_s| cpu_s / units),
            gpu_memory: readings.iter().filter_map(on_gpus).max(),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.readings == 0 {
            return f.write_str("no readings");
        }
        write!(f, "{:.1} s", self.seconds)?;
        if let Some(Percentiles { p50, p90, p99, .. }) = self.memory {
            write!(
                f,
                "; memory p50 {}, p90 {}, p99 {}",
                size(p50),
                size(p90),
                size(p99)
            )?;
        }
        if let Some(Percentiles { p50, p90, p99, .. }) = self.cores_busy {
            write!(f, "; cores busy p50 {p50:.1}, p90 {p90:.1}, p99 {p99:.1}")?;
        }
        if let Some(cpu_s) = self.cpu_s {
            write!(f, "; CPU {cpu_s:.2} s")?;
        }
        if let Some(each) = self.cpu_s_per_unit {
            write!(f, ", {each:.3} s per unit")?;
        }
        (self.gpu_memory).map_or(Ok(()), |bytes| write!(f, "; GPU memory {}", size(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_rank() {
        let of = |count: u64| {
            Percentiles::of((1..=count).rev(), u64::cmp).map(|p| [p.p50, p.p90, p.p99, p.max])
        };
        assert_eq!(
            [0, 1, 4, 10, 200].map(of),
            [
                None,
                Some([1; 4]),
                Some([2, 4, 4, 4]),
                Some([5, 9, 10, 10]),
                Some([100, 180, 198, 200])
            ]
        );
    }

    #[test]
    fn summary_is_one_line_and_may_be_empty() {
        let reading = |n: u64| Reading {
            time_ms: n * 2000,
            memory: Some((n + 1) << 29),
            cpu_s: Some(10.0 + 3.0 * n as f64),
            cores_busy: Some(if n == 0 { 9.0 } else { 1.5 }),
            ..Reading::default()
        };
        let readings = [0, 1, 2].map(reading);
        assert_eq!(
            Summary::of(&readings, 4.0).to_string(),
            "4.0 s; memory p50 1.0 GiB, p90 1.5 GiB, p99 1.5 GiB; cores busy p50 1.5, p90 1.5, p99 1.5; CPU 6.00 s, 1.500 s per unit"
        );
        assert_eq!(Summary::of(&readings, 0.0).cpu_s_per_unit, None);
        assert_eq!(Summary::of(&[], 1.0), Summary::default());
        assert_eq!(Summary::default().to_string(), "no readings");
        assert_eq!(Summary::of(&[Reading::default()], 1.0).to_string(), "0.0 s");
    }
}
