//! What the finished steps of a tracked run saved, read as docs/internals/format.md describes it.

use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::origin::Origin;
use super::problems::{Problems, SAVE_IT_YOURSELF};
use crate::checkpoint::job::state_at;
use crate::operate::export::input::Input;
use crate::store::{ArtifactReader, History, Location, Parts};
use crate::{Artifacts, Error, Identity, Result, Snapshot, Value, events};

/// The key of the state, and the start of the artifacts' names, that the Python package owns.
const PRIVATE: &str = "__stepkeep__";
/// What torch's wrappers add to a name, and paths leave out.
const WRAPPERS: [&str; 4] = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "module",
];
const TRANSIENT: &str = "these buffers are not persistent, so a loader makes them anew, whatever a \
                         step did to them";

#[derive(Default)]
pub(super) struct Tracked {
    /// The first release stored none.
    pub(super) origin: Option<Origin>,
    /// The latest value of each parameter and persistent buffer that a step saved.
    pub(super) saved: BTreeMap<String, Saved>,
    pub(super) inputs: Vec<Input>,
    /// The modules of the steps with no description. Each stored all of its module's tensors.
    pub(super) plain_modules: Vec<String>,
    /// The tensors that the first release noted as untied.
    pub(super) untied: Vec<String>,
    /// The position in `inputs` and the header of each artifact that has been opened.
    opened: HashMap<String, (usize, Metadata)>,
}

pub(super) struct Saved {
    pub(super) input: usize,
    pub(super) info: TensorInfo,
    /// Equal for tensors that are one view of one piece of memory.
    pub(super) memory: (usize, String, u64, Option<Vec<u64>>),
}

#[derive(Deserialize)]
struct Description {
    classes: BTreeMap<String, Option<String>>,
    #[serde(default)]
    remade: BTreeMap<String, Option<String>>,
    entries: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    kind: String,
    key: Option<String>,
    own: bool,
    moved: bool,
    tree: Option<IgnoredAny>,
    sharding: Option<IgnoredAny>,
    tie: Option<String>,
    offset: u64,
    strides: Option<Vec<u64>>,
}

/// What the last step to touch each path said of it. Entries come with that step's position.
#[derive(Default)]
struct Latest {
    classes: BTreeMap<String, Option<String>>,
    remade: BTreeMap<String, Option<String>>,
    entries: BTreeMap<String, (usize, Entry)>,
}

pub(super) fn join(path: &str, name: &str) -> String {
    match path {
        "" => name.into(),
        _ => format!("{path}.{name}"),
    }
}

pub(super) fn is_within(path: &str, module: &str) -> bool {
    module.is_empty() || (path.strip_prefix(module)).is_some_and(|rest| rest.starts_with('.'))
}

impl Tracked {
    /// Reads the first `finished` steps.
    pub(super) fn read(
        history: &History,
        snapshot: &Snapshot,
        finished: usize,
        problems: &mut Problems,
    ) -> Result<Self> {
        let (cursor, artifacts) = (snapshot.cursor() as u64, snapshot.artifacts());
        let (state, root) = (state_at(history, cursor, Parts::Blank)?, history.root());
        let Some(private) = state.get(PRIVATE).filter(|p| p.get("tracked").is_some()) else {
            return Err(Error::invalid(format!(
                "{} was made without run.track, so its artifacts are no model; export them without \
                 a base",
                root.path.display()
            )));
        };
        refuse_llm_compressor(snapshot.identity())?;
        let origin = private.get("origin").and_then(Value::as_bytes);
        let mut tracked = Self {
            origin: (origin.map(|packed| read_origin(history, cursor, packed))).transpose()?,
            ..Self::default()
        };
        let is_changes_only = private.get("changes_only").is_some();
        if is_changes_only {
            let why = "track_changes saves tensors alone, and none that the program changed before \
                       its first load or compare";
            problems.doubt(why, []);
        }

        let names = Vec::from_iter(
            snapshot
                .plan()
                .steps()
                .iter()
                .take(finished)
                .map(|s| s.name()),
        );
        let last_use: HashMap<_, _> = names.iter().zip(0..).collect();
        let mut latest = Latest::default();
        for (position, name) in names.iter().enumerate() {
            let artifact = format!("{PRIVATE}/{position}.json");
            if let Some(stored) = artifacts.get(&artifact) {
                let description = serde_json::from_slice(&stored.read()?).map_err(|error| {
                    Error::invalid(format!("{artifact} is malformed ({error})"))
                })?;
                latest.apply(position, description);
            } else if is_changes_only {
                return Err(Error::invalid(format!(
                    "{} lacks the tensors of step {name:?}; of replicated ranks, export rank-0",
                    root.path.display()
                )));
            } else if last_use[name] == position {
                let notes = private.get("tracked").and_then(|notes| notes.get(*name));
                let entries = tracked.plain_step(artifacts, name, notes, problems)?;
                (latest.entries).extend(entries.into_iter().map(|(path, e)| (path, (position, e))));
            }
        }
        tracked.check_structure(&latest, problems);
        for (path, (position, entry)) in latest.entries {
            let Some(key) = tracked.key_of(&path, &entry, names[position], problems) else {
                continue;
            };
            let artifact = match entry.own {
                true => format!("module/{}", names[position]),
                false => format!("{PRIVATE}/{position}"),
            };
            let (input, header) = tracked.open(artifacts, &artifact)?;
            let lacks = || Error::invalid(format!("the artifact {artifact} lacks {key}"));
            let tie = entry.tie.clone().unwrap_or_else(|| path.clone());
            let saved = Saved {
                input: *input,
                info: header.info(key).ok_or_else(lacks)?.clone(),
                memory: (position, tie, entry.offset, entry.strides),
            };
            tracked.saved.insert(path, saved);
        }
        Ok(tracked)
    }

    fn open(&mut self, artifacts: &Artifacts, name: &str) -> Result<&(usize, Metadata)> {
        if !self.opened.contains_key(name) {
            let malformed = || Error::invalid(format!("the artifact {name} holds no tensors"));
            let (input, header) = Input::open(artifacts.require(name)?)?.ok_or_else(malformed)?;
            self.opened.insert(name.into(), (self.inputs.len(), header));
            self.inputs.push(input);
        }
        Ok(&self.opened[name])
    }

    /// The entries that a step with no description would have had.
    fn plain_step(
        &mut self,
        artifacts: &Artifacts,
        name: &str,
        notes: Option<&Value>,
        problems: &mut Problems,
    ) -> Result<Vec<(String, Entry)>> {
        let keys = (self.open(artifacts, &format!("module/{name}"))?.1).offset_keys();
        let module = self.unwrapped("", name);
        if (self.origin.as_ref()).is_some_and(|origin| !origin.classes.contains_key(&module)) {
            let why = "these steps name their modules by an alias, which only the model resolves";
            problems.refuse(why, name);
            return Ok(Vec::new());
        }
        let mut entries = Vec::new();
        for key in keys {
            let path = self.unwrapped(&module, &key);
            if notes
                .is_some_and(|notes| notes.get(&*key).is_some_and(|n| n.get("untied").is_some()))
            {
                self.untied.push(path.clone());
            }
            // Such a step added nothing, and the origin lists all else.
            let is_transient = (self.origin.as_ref()).is_some_and(|o| !o.slots.contains_key(&path));
            let entry = Entry {
                kind: if is_transient { "transient" } else { "buffer" }.into(),
                key: Some(key),
                own: true,
                ..Entry::default()
            };
            entries.push((path, entry));
        }
        self.plain_modules.push(module);
        Ok(entries)
    }

    /// The path of a name in a module.
    fn unwrapped(&self, module: &str, name: &str) -> String {
        let descend = |path: String, part| {
            let below = join(&path, part);
            let is_real = match &self.origin {
                Some(origin) => origin.classes.contains_key(&below),
                None => part == "module" && !path.is_empty(),
            };
            if WRAPPERS.contains(&part) && !is_real {
                path
            } else {
                below
            }
        };
        name.split('.').fold(module.into(), descend)
    }

    fn check_structure(&self, latest: &Latest, problems: &mut Problems) {
        for (path, class) in &latest.classes {
            if class.as_ref() != self.origin.as_ref().and_then(|o| o.classes.get(path)) {
                let class = class.as_deref().unwrap_or("removed");
                let why = "steps replaced, added or removed modules";
                problems.refuse(why, format!("{path} ({class})"));
            }
        }
        for (path, text) in &latest.remade {
            if text.is_some() || path.ends_with("<class>") {
                problems.refuse("the run made hooks, modules or other objects", path);
            }
        }
    }

    /// The key of an entry in its artifact, if it is a tensor that a folder can hold.
    fn key_of<'a>(
        &self,
        path: &str,
        entry: &'a Entry,
        step: &str,
        problems: &mut Problems,
    ) -> Option<&'a str> {
        let why = match &*entry.kind {
            _ if entry.sharding.is_some() => "the root has only one rank's shard of these DTensors",
            "parameter" | "buffer" if entry.key.is_some() => return entry.key.as_deref(),
            "parameter" | "buffer" if entry.tree.is_some() => "these are tensor subclasses",
            "parameter" | "buffer" => "these tensors were left with no data",
            // A step saves its own module's, and those that it moved, also if it changed nothing.
            "transient" if entry.moved || is_within(path, &self.unwrapped("", step)) => {
                problems.doubt(TRANSIENT, [path.into()]);
                return None;
            }
            "transient" => TRANSIENT,
            "gone" if !self.origin.as_ref()?.slots.contains_key(path) => return None,
            "gone" => "steps removed tensors, which a loader would fill at random",
            "value" if path.rsplit('.').next() == Some("training") => return None,
            _ => "steps left attributes or extra state, which a loader would drop",
        };
        problems.refuse(why, path);
        None
    }
}

impl Latest {
    fn apply(&mut self, position: usize, step: Description) {
        let classes = step.classes.keys().map(|path| join(path, "<class>"));
        for path in step.entries.keys().cloned().chain(classes) {
            self.remade.remove(&path);
        }
        self.classes.extend(step.classes);
        self.remade.extend(step.remade);
        (self.entries).extend((step.entries.into_iter()).map(|(path, e)| (path, (position, e))));
    }
}

/// `packed` is from a state whose large parts stand as zeros, since they may fill the memory.
fn read_origin(history: &History, cursor: u64, packed: &[u8]) -> Result<Origin> {
    if let Some(origin) = Origin::unpack(packed) {
        return Ok(origin);
    }
    let reader = ArtifactReader::new(history.root());
    for part in history.outline(cursor)?.parts {
        if part.len == packed.len() as u64
            && let Some(origin) = Origin::unpack(&reader.read(Location::whole(part))?)
        {
            return Ok(origin);
        }
    }
    Err(Error::invalid(
        "the state's description of the first model is malformed",
    ))
}

/// The recipe is what tells: dynamic schemes and passes that need no data leave no tensor behind.
fn refuse_llm_compressor(identity: &Identity) -> Result<()> {
    const ONLY_RESCALE: [&str; 2] = ["SmoothQuantModifier", "LogarithmicEqualizationModifier"];
    let recipe = identity
        .get("compressed-tensors")
        .and(identity.get("recipe"));
    let modifiers = recipe.and_then(Value::as_slice).into_iter().flatten();
    let names = modifiers.filter_map(|modifier| modifier.as_map()?.iter().next()?.0.as_str());
    let quantizing = Vec::from_iter(names.filter(|name| !ONLY_RESCALE.contains(name)));
    if quantizing.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "this is a job of llm-compressor ({}), which alone can apply its scales, pack its weights \
         and write its quantization_config; {SAVE_IT_YOURSELF} with save_pretrained",
        events::list(&quantizing)
    )))
}
