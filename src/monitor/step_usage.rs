//! The thread that reads each step's usage, and gives the warnings of watching.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::pulse_writer::PulseWriter;
use crate::events::{self, Event};
use crate::store::Journal;
use crate::usage::{Trend, Window};

/// Steps get a window each up to this many in a row, and from then on at this pace. Faster ones
/// share a window, so that watching them costs no more.
const BURST: u32 = 200;
const PACE: Duration = Duration::from_millis(25);

pub(crate) enum Message {
    Began,
    /// With the cursor after the step.
    Ended(usize),
    Warning(String),
    End,
}

pub(crate) struct StepUsage {
    pulse_writer: PulseWriter,
    journal: Arc<Journal>,
    window: Option<Window>,
    trend: Trend,
    /// The cursor, and how many steps before it are in the window.
    unreported: Option<(usize, usize)>,
    /// When the splits so far would have ended, had they kept to the pace.
    paced: Instant,
}

impl StepUsage {
    pub(crate) fn new(pulse_writer: PulseWriter, journal: Arc<Journal>) -> Self {
        Self {
            pulse_writer,
            journal,
            window: None,
            trend: Trend::default(),
            unreported: None,
            paced: Instant::now(),
        }
    }

    pub(crate) fn run(mut self, messages: &Receiver<Message>) {
        let sampler = self.pulse_writer.instruments.sampler.clone();
        // Loading a model is where memory often runs out, so the job counts as busy from the start.
        sampler.set_busy(true);
        if let Err(error) = sampler.start() {
            events::warn(&format!("{error}; usage is read only between steps"));
        }
        for message in messages {
            match message {
                Message::Began => _ = self.window.get_or_insert_with(|| sampler.window()),
                Message::Ended(cursor) => {
                    let steps = self.unreported.map_or(1, |(_, steps)| steps + 1);
                    self.unreported = Some((cursor, steps));
                    let now = Instant::now();
                    if self.paced < now + BURST * PACE {
                        self.paced = self.paced.max(now) + PACE;
                        self.split();
                    }
                }
                Message::Warning(warning) => events::warn(&warning),
                Message::End => break,
            }
        }
        self.split();
        self.say_if_abandoned();
    }

    fn split(&mut self) {
        let (Some(window), Some((cursor, steps))) = (&mut self.window, self.unreported.take())
        else {
            return;
        };
        let usage = window.split(steps as f64);
        let event = Event::new("checkpoint_step", cursor as u64, usage.to_string());
        self.journal
            .add(&event.with("covers", steps).with("usage", &usage));

        let latest = self.pulse_writer.instruments.sampler.latest();
        let most = latest.and_then(|reading| Some(reading.memory? + reading.memory_available?));
        let (Some(memory), Some(most), Some(plan)) =
            (usage.memory, most, self.pulse_writer.plan.get())
        else {
            return;
        };
        let room = most.saturating_sub(memory.max);
        if let Some(warning) = self.trend.check(cursor, plan.len(), memory.max, room) {
            let event = Event::new("checkpoint_memory_trend", cursor as u64, warning);
            self.journal.record(&event.warn_if(true));
        }
    }

    /// The pulse goes with the lease, so a run that ends inside a step tells the journal.
    fn say_if_abandoned(&self) {
        let workers = self.pulse_writer.instruments.board.peek();
        if let Some(step) = self.pulse_writer.last_seen(&workers).step {
            self.pulse_writer.instruments.sampler.now();
            let seen = self.pulse_writer.last_seen(&workers);
            let event = Event::new(
                "checkpoint_abandoned",
                step as u64,
                format!("ended in {seen}"),
            );
            self.journal.add(&event.with("last_seen", seen));
        }
    }
}
