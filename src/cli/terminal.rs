//! Standard error and standard input: warnings, errors and questions.

use std::fmt::{Debug, Display};
use std::io::{self, IsTerminal, Write};

use console::Style;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::failure::Failure;
use super::output::{Code, escaped};

fn say(label: &str, style: Style, message: &impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(escaped).collect();
    let label = style.for_stderr().bold().apply_to(label);
    let _ = writeln!(io::stderr(), "{label}: {}", lines.join("\n"));
}

/// Shows why the command fails, where no [`Error`](crate::Error) tells it.
pub(super) fn error(message: &impl Display, advice: Option<String>) {
    fail(Failure::new("failed", message, advice));
}

pub(super) fn fail(failure: Failure) {
    say("error", Style::new().red(), &failure.message);
    if let Some(advice) = &failure.next {
        let _ = writeln!(io::stderr(), "{}", escaped(advice));
    }
    failure.note_shown();
}

/// Runs `work`, and shows the library's warnings.
pub(super) fn showing_warnings<T>(work: impl FnOnce() -> T) -> T {
    struct Warnings;
    impl<S: Subscriber> Layer<S> for Warnings {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
            event.record(&mut |field: &Field, value: &dyn Debug| {
                if field.name() == "message" && *event.metadata().level() <= Level::WARN {
                    say("warning", Style::new().yellow(), &format_args!("{value:?}"));
                }
            });
        }
    }
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Warnings), work)
}

/// Asks a question. `None` if there is no terminal to ask on.
pub(super) fn ask(question: &str) -> Option<String> {
    io::stdin().is_terminal().then(|| {
        let _ = write!(io::stderr(), "{} ", escaped(question));
        let mut answer = String::new();
        // No answer is a refusal.
        let _ = io::stdin().read_line(&mut answer);
        answer.trim().to_lowercase()
    })
}

/// Gets leave to drop progress. Without it, says so and returns the exit code.
pub(super) fn confirm(loss: &str, yes: bool) -> Result<(), Code> {
    let answer = if yes {
        Some("y".into())
    } else {
        ask(&format!("{loss}. Go on? [y/N]"))
    };
    let (message, code) = match answer.as_deref() {
        Some("y" | "yes") => return Ok(()),
        Some(_) => ("nothing was changed".into(), Code::Failure),
        None => (format!("{loss}; pass --yes to go on"), Code::Usage),
    };
    let kind = if code == Code::Usage {
        "usage"
    } else {
        "failed"
    };
    fail(Failure::new(kind, &message, None));
    Err(code)
}
