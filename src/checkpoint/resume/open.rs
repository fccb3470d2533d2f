//! Opening a run's root and its mirror, and refusing what can be refused before the job loads.

use std::path::Path;

use crate::checkpoint::commit::time_limit::TimeLimit;
use crate::checkpoint::config::Config;
use crate::checkpoint::config::options::Resume;
use crate::checkpoint::ranks::collective::Collective;
use crate::checkpoint::ranks::placement::Placement;
use crate::checkpoint::reporter::Reporter;
use crate::mirror::Mirror;
use crate::monitor::notice::Notice;
use crate::paths::quoted;
use crate::store::{Journal, LeasedRoot, Root, has_generations, member_root};
use crate::sys::env::Env;
use crate::{Error, Result, events};

/// A checkpoint that holds its root, and has not seen its job.
pub(crate) struct Opened {
    pub(crate) reporter: Reporter,
    pub(crate) leased: LeasedRoot,
    // After the lease, which must not wait for the other ranks to hear that this one has left.
    pub(crate) collective: Collective,
    pub(crate) mirror: Option<Mirror>,
    pub(crate) config: Config,
    pub(crate) limit: TimeLimit,
    /// The token of this rank's workspace, or of rank 0's in a group.
    pub(crate) attempt: String,
}

impl Opened {
    pub(crate) fn new(mut config: Config, mut env: Env) -> Result<Self> {
        let mut collective = Collective::new(config.group.take().map(|group| group.0))?;
        let (rank, plain_disk) = (collective.rank(), env.disk.clone());
        let limit = TimeLimit::new(&config, rank.unwrap_or(0), &*env.host);
        if let Some(flag) = &config.abort {
            env = env.aborting_on(flag.clone());
        }
        // Looked at first, so that a mistyped path is not created.
        let look = config.validate().and_then(|()| {
            let root = member_root(&Root::new(config.root(), env.clone())?, rank)?;
            let mirror = config
                .connect()?
                .map(|store| Mirror::open_for(&store, rank));
            let mirror = mirror.transpose()?;
            let resumes = config.resume != Resume::Required
                || mirror.as_ref().is_some_and(|m| m.cursor().is_some())
                || has_generations(&root)?;
            Ok((root, mirror, resumes))
        });
        let ((root, mirror, _), all) =
            collective.report("open", look, |(_, m, resumes)| (m.is_some(), *resumes))?;
        let leased = if all.iter().any(|(has, _)| *has != mirror.is_some()) {
            Err(Error::invalid(
                "some ranks have a mirror, and some have none; give all ranks the same mirror",
            ))
        } else if !all.iter().any(|(_, resumes)| *resumes) {
            Err(nothing_to_resume(&config))
        } else {
            take_lease(&config, &root.path, env, mirror.as_ref()).map_err(with_repair)
        };
        let token = |leased: &LeasedRoot| leased.workspace().token().to_owned();
        let say = |leased: &LeasedRoot| (token(leased), Placement::of(&*leased.root.host));
        let (mut leased, all) = collective.report("the lease", leased, say)?;
        let (attempts, placements): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let own = &placements[rank.unwrap_or(0)];
        config.staging.ranks = own.sharing_memory(&placements);
        leased.share_cores(own.sharing_cores(&placements))?;
        let workspace = leased.workspace().clone();
        Notice::opened(&leased.root.path, workspace.token()).send();
        let mut opened = Self {
            reporter: Reporter::new(&leased, &config, plain_disk, rank.is_none()),
            leased,
            collective,
            mirror,
            config,
            limit,
            attempt: attempts.into_iter().next().unwrap_or_default(),
        };
        opened.stop_waiting_when(move || workspace.is_asked_to_stop());
        Ok(opened)
    }

    /// Makes a resume give up on a mirror that is away.
    pub(crate) fn stop_waiting_when(
        &mut self,
        is_stopped: impl Fn() -> bool + Send + Sync + 'static,
    ) {
        if let Some(mirror) = &mut self.mirror {
            mirror.patience().end_when(is_stopped);
        }
    }
}

/// Adds to the damage of `CURRENT` the command that mends it.
fn with_repair(error: Error) -> Error {
    match &error {
        Error::Corrupt { root, damage, .. } if damage.iter().any(|d| d.is_in_current()) => {
            let advice = format!("to rebuild CURRENT, run: stepkeep repair {}", quoted(root));
            error.advising(&advice)
        }
        _ => error,
    }
}

pub(super) fn nothing_to_resume(config: &Config) -> Error {
    let nor = config
        .mirror
        .as_ref()
        .map_or("", |_| ", nor does its mirror");
    Error::not_found(format!(
        "{} holds no checkpoint{nor}, and resume is `required`; check the path, or set resume to \
         `auto` to start from the first step",
        config.root().display()
    ))
}

fn take_lease(
    config: &Config,
    path: &Path,
    env: Env,
    mirror: Option<&Mirror>,
) -> Result<LeasedRoot> {
    let refuse = |root, cursor: Option<u64>| match cursor {
        Some(cursor) if config.resume == Resume::Never => {
            let cursor = cursor as usize;
            Err(Error::Exists { root, cursor })
        }
        _ => Ok(()),
    };
    if let Some(mirror) = mirror {
        refuse(mirror.address().as_path(), mirror.cursor())?;
        mirror.probe()?;
    }
    let leased = LeasedRoot::open(path, env)?;
    refuse(
        leased.root.path.to_path_buf(),
        leased.found.cursors().next(),
    )?;
    if let Some(mirror) = mirror.filter(|mirror| mirror.cursor().is_none()) {
        let address = mirror.address();
        if let Some(steps @ 1..) = last_mirrored(&leased.root, &address.to_string()) {
            events::warn(&format!(
                "the mirror {address} held {steps} steps and is empty now, so this run fills it \
                 anew; if its file system is not mounted, end the run and mount it"
            ));
        }
    }
    Ok(leased)
}

/// How many steps the journal last saw in this mirror.
fn last_mirrored(root: &Root, address: &str) -> Option<u64> {
    Journal::last(root, |event| event["mirror"] == address)?["mirrored"].as_u64()
}
