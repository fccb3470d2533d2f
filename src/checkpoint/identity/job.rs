//! What the checkpoint adds to a generation: the job object, and the manifest's notes.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize};

use super::Identity;
use super::provenance::{Lineage, Span, rebase};
use crate::devices::{Placement, Topology};
use crate::looper::{Plan, Step, StopReason};
use crate::state::allocator::{Allocator, allocate};
use crate::state::{Value, codec};
use crate::store::{
    Continuation, History, Loaded, Magic, Manifest, Parts, Root, Unreadable, object_name,
};
use crate::sys::buffer::Buffer;
use crate::{Difference, Error, Result, limits, wire};

/// The identity and the plan.
pub(crate) struct Job {
    pub(crate) identity: Identity,
    pub(crate) plan: Plan,
}

/// A step's kind, index and name.
type StoredStep<'a> = (&'a str, u64, &'a str);

/// The key of the identity under which a rank's place is recorded.
pub(crate) const RESERVED: &str = "stepkeep_group";

impl Job {
    pub(crate) fn encode(&self) -> Result<Bytes> {
        let identity = codec::encode(self.identity.as_value())?.body.concat();
        if identity.len() > limits::IDENTITY_BYTES {
            return Err(Error::invalid(format!(
                "the identity has {} bytes, above the limit of {}; give large inputs as fingerprints",
                identity.len(),
                limits::IDENTITY_BYTES
            )));
        }
        let steps = self.plan.steps().iter();
        let steps: Vec<StoredStep> = steps
            .map(|s| (s.kind(), s.index() as u64, s.name()))
            .collect();
        let mut bytes = Magic::JOB.header();
        wire::encode(&steps, &mut bytes)?;
        bytes.extend(identity);
        Ok(bytes.into())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let (steps, identity) = wire::decode::<Vec<StoredStep>>(Magic::JOB.strip(bytes)?)?;
        if identity.len() > limits::IDENTITY_BYTES {
            return Err("has an identity above the limit".into());
        }
        let invalid = |error| format!("is not a valid job ({error})");
        let steps = steps
            .into_iter()
            .map(|(kind, i, name)| Step::new(kind, i as usize, name));
        Ok(Self {
            plan: Plan::new(steps).map_err(invalid)?,
            identity: Identity::from_value(codec::decode(identity, Vec::new())?)
                .map_err(invalid)?,
        })
    }
}

/// The checkpoint's part of a manifest.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Notes {
    /// The length of the plan, so that progress can be told from the manifest alone.
    pub(crate) steps: usize,
    pub(crate) devices: Topology,
    /// Set if the run stopped at this generation.
    #[serde(deserialize_with = "known_reason")]
    pub(crate) stop: Option<StopReason>,
    /// What `allow_changes` let differ from the generation before.
    pub(crate) changed: Vec<Difference>,
    /// How many ranks committed it together, if it is a rank's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) world_size: Option<usize>,
    /// The first steps, if they ran otherwise than the last. The first release wrote none.
    #[serde(default)]
    pub(crate) earlier: Option<Vec<Span>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fork: Option<Lineage>,
}

impl Notes {
    /// `None` if they are malformed.
    pub(crate) fn of(manifest: &Manifest) -> Option<Self> {
        Self::deserialize(&manifest.notes).ok()
    }

    /// How many steps have their results in the generation at `cursor`. That is more than the
    /// cursor while a fork is replayed.
    pub(crate) fn finished(&self, cursor: u64) -> u64 {
        cursor.max(self.fork.as_ref().map_or(0, |fork| fork.at as u64))
    }

    /// All the finished steps of the generation at `cursor`.
    pub(crate) fn spans(&self, cursor: u64) -> Vec<Span> {
        let (mut spans, end) = (
            self.earlier.clone().unwrap_or_default(),
            self.finished(cursor),
        );
        if spans.last().is_none_or(|last| last.end < end as usize) {
            spans.push(Span {
                end: end as usize,
                settings: Default::default(),
                devices: self.devices.clone(),
                root: None,
                recorded: self.earlier.is_some(),
            });
        }
        spans
    }

    /// Says so if a mirror's generation, which this is, is not of the same fork as a root's.
    pub(crate) fn other_lineage(&self, own: &Self) -> Option<Difference> {
        let [theirs, own] = [self, own].map(|notes| notes.fork.as_ref());
        let describe = |fork: Option<&Lineage>| match fork {
            Some(fork) => format!("the fork {:.11} of {}", fork.id, fork.parent),
            None => "no fork".into(),
        };
        (theirs.map(|fork| &fork.id) != own.map(|fork| &fork.id))
            .then(|| Difference::new("fork", Some(describe(theirs)), Some(describe(own))))
    }
}

/// What an attempt's notes take over from the generation that it resumed.
#[derive(Default)]
pub(crate) struct Heritage {
    /// Allowed changes of the identity that no manifest records yet.
    pub(crate) changed: Vec<Difference>,
    pub(crate) earlier: Vec<Span>,
    pub(crate) fork: Option<Lineage>,
}

impl Heritage {
    pub(crate) fn of(notes: &Notes, cursor: u64, changed: Vec<Difference>) -> Self {
        let (mut earlier, fork) = (notes.spans(cursor), notes.fork.clone());
        rebase(&mut earlier, &changed);
        Self {
            changed,
            earlier,
            fork,
        }
    }

    /// How many steps a fork took over.
    pub(crate) fn reused(&self) -> u64 {
        self.fork.as_ref().map_or(0, |fork| fork.at as u64)
    }
}

/// A reason that a later release added must not make a whole generation read as damaged.
fn known_reason<'de, D: Deserializer<'de>>(notes: D) -> Result<Option<StopReason>, D::Error> {
    Ok(StopReason::deserialize(serde_json::Value::deserialize(notes)?).ok())
}

/// Reads the job and the notes of a generation.
pub(crate) fn read(root: &Root, manifest: &Manifest, job: &[u8]) -> Result<(Job, Notes)> {
    let job_file = object_name(manifest.job.digest);
    let job = Job::decode(job).map_err(|why| root.unreadable(&job_file, why))?;
    let (cursor, steps) = (manifest.cursor, job.plan.len());
    let problem = match Notes::deserialize(&manifest.notes) {
        Ok(notes) if notes.finished(cursor) <= steps as u64 => return Ok((job, notes)),
        Ok(_) => format!("has a plan of {steps} steps, and its manifest a cursor of {cursor}"),
        Err(error) => format!("belongs to a manifest with malformed notes ({error})"),
    };
    Err(root.unreadable(&job_file, problem.into()))
}

/// Reads the job and the notes of a retained generation, of which nothing else is read.
pub(crate) fn read_at(history: &History, cursor: u64) -> Result<(Job, Notes)> {
    let manifest = history.manifest(cursor)?;
    read(history.root(), &manifest, &history.job(&manifest)?)
}

/// The state of a retained generation. No artifact is read.
pub(crate) fn state_at(history: &History, cursor: u64, parts: Parts) -> Result<Value> {
    let manifest = history.manifest(cursor)?;
    history.continuation(&manifest, parts, codec::decode)
}

/// Memory for each large part of a continuation, or for none if it is malformed.
pub(crate) fn allocate_parts(
    continuation: &Continuation,
    allocator: &Allocator,
    placement: &Placement,
) -> Result<Vec<Buffer>> {
    let values = codec::allocations(continuation.body(), &continuation.part_lens());
    let mut values = values.unwrap_or_default();
    for layout in values.iter_mut().filter_map(|value| value.tensor.as_mut()) {
        layout.device = placement.device_for(&layout.device);
    }
    allocate(&values, Some(allocator))
}

/// Decodes a generation's continuation, and takes its large parts.
pub(crate) fn take_state(root: &Root, loaded: &mut Loaded, placement: &Placement) -> Result<Value> {
    let parts = std::mem::take(&mut loaded.parts);
    decode_state(root, loaded, parts, placement)
}

pub(crate) fn decode_state<P>(
    root: &Root,
    of: &Loaded<P>,
    parts: Vec<Buffer>,
    placement: &Placement,
) -> Result<Value> {
    let file = object_name(of.generation.manifest.continuation.digest);
    codec::decode_onto(of.continuation.body(), parts, &|d| placement.device_for(d))
        .map_err(|why| root.unreadable(&file, why.into()))
}
