//! How long uploads take, from the last one and from the one under way.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(super) struct Pace {
    /// How long the last upload of a newest generation took.
    last: Duration,
    current: Option<Upload>,
}

struct Upload {
    began: Instant,
    bytes: u64,
    sent: u64,
    /// When its last piece arrived.
    moved: Instant,
}

impl Pace {
    pub(super) fn begin(&mut self, bytes: u64, now: Instant) {
        self.current = Some(Upload {
            began: now,
            bytes,
            sent: 0,
            moved: now,
        });
    }

    pub(super) fn sent(&mut self, bytes: u64, now: Instant) {
        if let Some(upload) = &mut self.current {
            (upload.sent, upload.moved) = (upload.sent + bytes, now);
        }
    }

    /// Notes that the upload under way was of the newest generation, and has ended.
    pub(super) fn end_newest(&mut self, now: Instant) {
        if let Some(upload) = &self.current {
            self.last = now.saturating_duration_since(upload.began);
        }
    }

    /// The time to allow for one upload. An outage does not add to it.
    pub(super) fn upload_time(&self) -> Duration {
        let unfinished = (self.current.as_ref()).filter(|u| (1..u.bytes).contains(&u.sent));
        let projected = unfinished.map(|upload| {
            let so_far = upload.moved.saturating_duration_since(upload.began);
            so_far.mul_f64(upload.bytes as f64 / upload.sent as f64)
        });
        self.last.max(projected.unwrap_or_default())
    }

    /// When a piece last arrived, or an upload began.
    pub(super) fn last_moved(&self) -> Option<Instant> {
        Some(self.current.as_ref()?.moved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upload_under_way_is_projected_from_what_has_arrived() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        pace.begin(1000, at(0));
        assert_eq!(pace.upload_time(), Duration::ZERO);
        pace.sent(250, at(100));
        assert_eq!(pace.upload_time().as_secs(), 400);
        pace.sent(750, at(300));
        pace.end_newest(at(310));
        assert_eq!(pace.upload_time().as_secs(), 310);

        pace.begin(4000, at(400));
        pace.sent(1000, at(410));
        assert_eq!(pace.upload_time().as_secs(), 310);
        pace.sent(1000, at(800));
        assert_eq!(pace.upload_time().as_secs(), 800);
    }
}
