//! A listing of roots in Prometheus's text format.

use std::io::Write;

use crate::operate::{Flag, ListedRoot, State, path_text};

const STATES: [State; 5] = [
    State::Empty,
    State::Running,
    State::Stopped,
    State::Interrupted,
    State::Finished,
];

type Figure = fn(&ListedRoot) -> Option<f64>;

const FIGURES: [(&str, &str, Figure); 6] = [
    ("durable_steps", "How many steps are durable.", |root| {
        Some(root.cursor? as f64)
    }),
    ("planned_steps", "The length of the plan.", |root| {
        Some(root.steps? as f64)
    }),
    (
        "mirrored_steps",
        "How many steps the mirror holds.",
        |root| Some(root.mirror.as_ref()?.cursor as f64),
    ),
    (
        "last_commit_age_seconds",
        "The age of the newest generation.",
        |root| root.last_commit_age_s,
    ),
    (
        "time_left_seconds",
        "How long the remaining steps will take.",
        |root| root.time_left_s,
    ),
    (
        "quiet_seconds",
        "The time since a running job advanced.",
        |root| root.quiet_s,
    ),
];

/// Every state and every flag has a sample, so that an alert's series does not come and go.
pub(super) fn write(roots: &[ListedRoot], out: &mut impl Write) {
    let labelled: Vec<_> = roots.iter().map(|root| (label(root), root)).collect();
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let _ = writeln!(out, "# HELP stepkeep_{name} {help}");
        let _ = writeln!(out, "# TYPE stepkeep_{name} gauge");
        for (labels, value) in samples {
            let _ = writeln!(out, "stepkeep_{name}{{{labels}}} {value}");
        }
    };
    let states = labelled.iter().flat_map(|(label, root)| {
        STATES.map(|state| {
            let is_in = root.state == Some(state);
            (format!("{label},state=\"{state}\""), is_in.into())
        })
    });
    gauge("state", "1 for the state of the run.", states.collect());
    let flags = labelled.iter().flat_map(|(label, root)| {
        Flag::ALL.map(|flag| {
            let (name, has) = (
                flag.to_string().replace(' ', "_"),
                root.flags.contains(&flag),
            );
            (format!("{label},flag=\"{name}\""), has.into())
        })
    });
    gauge("flag", "1 for what needs a person.", flags.collect());
    for (name, help, figure) in FIGURES {
        let samples =
            (labelled.iter()).filter_map(|(label, root)| Some((label.clone(), figure(root)?)));
        gauge(name, help, samples.collect());
    }
}

fn label(root: &ListedRoot) -> String {
    let path = path_text(&root.root).replace('\\', r"\\");
    format!(
        "root=\"{}\"",
        path.replace('"', "\\\"").replace('\n', r"\n")
    )
}
