//! The library's events, passed to `stepkeep._events.emit`.

use std::fmt::Debug;

use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::{Dispatch, Event, Level, Metadata};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Context, Layer};

/// Sends the events that belong to no run to the logger alone.
pub(crate) fn install_default() {
    // It fails only if the module is initialised twice, and then it is set already.
    let _ = tracing::dispatcher::set_global_default(dispatch(None));
}

/// Sends events to the logger, and to a run's own listener.
pub(crate) fn dispatch(listener: Option<Py<PyAny>>) -> Dispatch {
    Dispatch::new(Forwarder(listener).with_subscriber(Registry::default()))
}

struct Forwarder(Option<Py<PyAny>>);

#[derive(Default)]
struct Fields {
    event: Option<String>,
    cursor: Option<u64>,
    detail: Option<String>,
    message: String,
}

impl Layer<Registry> for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, Registry>) -> bool {
        metadata.is_event() && metadata.target() == "stepkeep"
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let mut f = Fields::default();
        event.record(&mut f);
        let warning = *event.metadata().level() <= Level::WARN;
        // No call of ours waits for another thread while it holds the GIL, so this cannot hang.
        crate::runtime::interpreter::attach(|py| {
            let arguments = (warning, f.message, f.event, f.cursor, f.detail, &self.0);
            let module = py.import("stepkeep._events");
            if let Err(error) = module.and_then(|module| module.call_method1("emit", arguments)) {
                error.write_unraisable(py, None);
            }
        });
    }
}

impl Visit for Fields {
    fn record_str(&mut self, _: &Field, value: &str) {
        self.event = Some(value.to_owned());
    }

    fn record_u64(&mut self, _: &Field, value: u64) {
        self.cursor = Some(value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "detail" => self.detail = Some(format!("{value:?}")),
            _ => self.message = format!("{value:?}"),
        }
    }
}
