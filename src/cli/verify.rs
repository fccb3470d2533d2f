//! `stepkeep verify`

use std::path::PathBuf;

use console::Style;
use indicatif::{ProgressBar, ProgressStyle};

use super::advice::RESTORE;
use super::output::{Code, Output, count, cursors, quoted, ranks_here, size};
use crate::Result;
use crate::operate::{self, Verification};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar =
        ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let found = operate::verify(&args.root, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let found = found?;
    out.report(&found, |out| describe(&found, &quoted(&args.root), out))?;
    Ok(Code::fine_if(
        found.damage.is_empty() && found.resume_at.is_some(),
    ))
}

fn describe(found: &Verification, root: &str, out: &mut Output) {
    match found.damage.len() {
        0 if found.resume_at.is_none() => out.styled(
            &Style::new().red().bold(),
            "damaged: no checkpoint is common to all ranks",
        ),
        0 => {
            let (objects, generations) = (
                count(found.objects, "object"),
                count(found.whole.len(), "generation"),
            );
            let text = format!("whole: {objects} ({}) in {generations}", size(found.bytes));
            out.styled(&Style::new().green().bold(), text);
        }
        files => out.styled(
            &Style::new().red().bold(),
            format!("damaged: {}", count(files, "file")),
        ),
    }
    if !found.ranks.is_empty() {
        out.line(format!(
            "  ranks: {}",
            ranks_here(found.ranks.len(), found.world_size)
        ));
    }
    let has_lost_current = found
        .damage
        .iter()
        .any(|damage| damage.generations.is_empty());
    let rank = if found.ranks.is_empty() {
        ""
    } else {
        "/rank-N"
    };
    for damage in &found.damage {
        out.line(format!("  {}", damage.damage));
        if !damage.generations.is_empty() {
            out.line(format!(
                "    generations: {}",
                cursors(damage.generations.iter().copied())
            ));
        }
    }
    out.line(match found.resume_at {
        Some(cursor) => format!("a resume would start after {}", count(cursor, "step")),
        None if has_lost_current => {
            format!("a resume would be refused; try: stepkeep repair {root}{rank}")
        }
        None => {
            let advice = found.advice.as_deref().unwrap_or(RESTORE);
            format!("a resume would be refused; {advice}")
        }
    });
}
