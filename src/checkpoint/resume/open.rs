//! Opening a run's root and its mirror, and refusing what can be refused before the job loads.

use std::path::Path;

use crate::checkpoint::config::Config;
use crate::checkpoint::config::options::Resume;
use crate::checkpoint::ranks::collective::Party;
use crate::checkpoint::ranks::group::Ranks;
use crate::mirror::Mirror;
use crate::store::{Journal, Root, Writer};
use crate::sys::env::Env;
use crate::{Error, Result, events};

/// What a run works with beside its root.
pub(crate) struct Links {
    pub(crate) party: Party,
    pub(crate) mirror: Option<Mirror>,
}

impl Links {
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

pub(crate) fn open(config: &mut Config, mut env: Env) -> Result<(Writer, Links)> {
    let ranks = config.group.take().map(|group| Ranks::new(group.0));
    let mut party = Party(ranks.transpose()?);
    let rank = party.0.as_ref().map(|ranks| ranks.rank);
    if let Some(flag) = &config.abort {
        env = env.aborting_on(flag.clone());
    }
    // Looked at first, so that a mistyped path is not created.
    let look = config.validate().and_then(|()| {
        let root = Root::new(config.root(), env.clone())?.member(rank)?;
        let mirror = config
            .connect()?
            .map(|store| Mirror::open_for(&store, rank))
            .transpose()?;
        let resumes = config.resume != Resume::Required
            || mirror.as_ref().is_some_and(|m| m.cursor().is_some())
            || root.has_generations()?;
        Ok((root, mirror, resumes))
    });
    let ((root, mirror, _), all) =
        party.report("open", look, |(_, m, resumes)| (m.is_some(), *resumes))?;
    let refusal = if all.iter().any(|(has, _)| *has != mirror.is_some()) {
        Some(Error::invalid(
            "some ranks have a mirror, and some have none",
        ))
    } else {
        (!all.iter().any(|(_, resumes)| *resumes)).then(|| nothing_to_resume(config))
    };
    let writer = refusal.map_or_else(|| take_lease(config, &root.path, env, mirror.as_ref()), Err);
    let (mut writer, attempts) = party.report("the lease", writer, |w| w.attempt.clone())?;
    writer.attempt = attempts.into_iter().next().unwrap_or_default();
    let mut links = Links { party, mirror };
    let workspace = writer.workspace().clone();
    links.stop_waiting_when(move || workspace.is_asked_to_stop());
    Ok((writer, links))
}

pub(crate) fn nothing_to_resume(config: &Config) -> Error {
    let nor = config
        .mirror
        .as_ref()
        .map_or("", |_| ", nor does its mirror");
    Error::not_found(format!(
        "{} holds no checkpoint{nor}, and resume is `required`",
        config.root().display()
    ))
}

fn take_lease(config: &Config, path: &Path, env: Env, mirror: Option<&Mirror>) -> Result<Writer> {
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
    let writer = Writer::open(path, env, config.retention)?;
    refuse(writer.root().path.to_path_buf(), writer.listed_cursor())?;
    if let Some(mirror) = mirror.filter(|mirror| mirror.cursor().is_none()) {
        let address = mirror.address();
        if let Some(held @ 1..) = last_mirrored(writer.root(), &address.to_string()) {
            events::warn(&format!(
                "the mirror {address} held {held} steps and is empty now, so this run fills it \
                 anew; if its file system is not mounted, end the run and mount it"
            ));
        }
    }
    Ok(writer)
}

/// How many steps the journal last saw in this mirror.
fn last_mirrored(root: &Root, address: &str) -> Option<u64> {
    let journal = Journal::tail(root, u64::MAX).ok()?;
    let lines = journal.rsplit(|byte| *byte == b'\n');
    let mut events = lines.filter_map(|line| serde_json::from_slice(line).ok());
    events.find(|event: &serde_json::Value| event["mirror"] == address)?["mirrored"].as_u64()
}
