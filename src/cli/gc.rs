//! `stepkeep gc`

use std::path::PathBuf;

use super::output::{Code, Output, count, row, size};
use crate::{Result, operate};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints. Of a group of ranks, name one, such
    /// as ckpt/rank-0
    root: PathBuf,
    /// Say what would be freed, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let gc = operate::gc(&args.root, args.dry_run)?;
    out.report(&gc, |out| {
        out.line(format!(
            "{} {}",
            if gc.dry_run { "would free" } else { "freed" },
            size(gc.bytes)
        ));
        let kinds = [
            ("unreachable objects", gc.objects),
            ("temporary files", Some(gc.work)),
            ("scratch space", Some(gc.scratch)),
        ];
        out.table(
            "  ",
            kinds.map(|(kind, freed)| match freed {
                Some(freed) => row![kind, count(freed.files, "file"), size(freed.bytes)],
                None => row![
                    kind,
                    "all stay, because a checkpoint is damaged; see stepkeep verify"
                ],
            }),
        );
        for kept in &gc.kept {
            out.line(format!(
                "kept {} in {}: pid {} on {} may still be using it. Once that has ended, remove the folder.",
                size(kept.bytes),
                kept.path,
                kept.pid,
                kept.host.escape_debug()
            ));
        }
    })?;
    Ok(Code::fine_if(gc.objects.is_some()))
}
