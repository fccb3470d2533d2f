//! Listening to the library's `tracing` events, for its warnings and its commits.

use std::collections::HashMap;
use std::fmt::Debug;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::report::Report;

/// Sends the events to `report`. A commit is reported once it is durable, which is usually while
/// the next layer runs.
pub fn listen(report: Report) -> anyhow::Result<()> {
    let subscriber = tracing_subscriber::registry().with(Listener(report));
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

struct Listener(Report);

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = HashMap::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        let field = |name| fields.get(name).map_or("", String::as_str);
        if *event.metadata().level() <= Level::WARN {
            self.0.warn(field("message"));
        }
        if field("event").trim_matches('"') == "checkpoint_committed"
            && let Ok(cursor) = field("cursor").parse()
        {
            self.0.saved(cursor);
        }
    }
}
