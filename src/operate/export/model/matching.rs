//! Which key of the base each path of the tracked model is, and whether a loader would agree.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter;

use safetensors::Dtype;

use super::base::Base;
use super::origin::{Elements, Origin, Slot, is_float};
use super::problems::Problems;
use super::tracked::{Saved, Tracked, is_within};
use crate::{Error, Result, events};

const UNTIED: &str = "steps untied these from tensors that a loader would tie them to again";
const NEW: &str = "the base has no such tensors, so a loader would drop them";
const RENAMED: &str = "the base has these under other names or in other forms, or not at all (if \
                       transformers converts them as it loads, give as the base what \
                       save_pretrained(folder, save_original_format=False) writes of the loaded model)";

pub(super) struct Matched {
    /// The path of the saved tensor that takes the place of each of these keys.
    pub(super) replaced: HashMap<String, String>,
    /// The dtype that the model was loaded in.
    pub(super) dtype: Option<Dtype>,
}

/// How keys and paths differ: a base may lack the `base_model_prefix`, and a run may have tracked
/// a part of its model.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix<'a> {
    of_path: &'a str,
    of_key: &'a str,
}

impl Prefix<'_> {
    fn key<'b>(self, path: &str, base: &'b Base) -> Option<&'b str> {
        let key = format!("{}{}", self.of_key, path.strip_prefix(self.of_path)?);
        Some(base.tensors.get_key_value(&key)?.0)
    }
}

/// The prefixes that give the most paths a key.
fn likely_prefixes<'a>(paths: HashSet<&'a str>, base: &'a Base) -> Vec<Prefix<'a>> {
    let splits = |name: &'a str| {
        let ends = name.match_indices('.').map(|(dot, _)| dot + 1);
        iter::once(0).chain(ends).map(move |end| name.split_at(end))
    };
    let mut votes = BTreeMap::from([(Prefix::default(), 0)]);
    for (of_key, path) in base.tensors.keys().flat_map(|key| splits(key)) {
        if paths.contains(path) {
            *votes
                .entry(Prefix {
                    of_path: "",
                    of_key,
                })
                .or_default() += 1;
        }
    }
    for (of_path, key) in paths.iter().flat_map(|path| splits(path).skip(1)) {
        if base.tensors.contains_key(key) {
            *votes
                .entry(Prefix {
                    of_path,
                    of_key: "",
                })
                .or_default() += 1;
        }
    }
    let most = votes.values().max().copied();
    votes.retain(|_, count| Some(*count) == most);
    votes.into_keys().collect()
}

/// The one prefix under which every tensor of the base is as the run first saw it.
fn prefix_of<'a>(tracked: &'a Tracked, base: &'a Base) -> Result<Prefix<'a>> {
    let slots = tracked.origin.iter().flat_map(|origin| &origin.slots);
    let paths = slots
        .clone()
        .map(|(path, _)| path)
        .chain(tracked.saved.keys());
    let (mut fitting, mut differing) = (Vec::new(), Vec::new());
    for prefix in likely_prefixes(paths.map(String::as_str).collect(), base) {
        let before = differing.len();
        for (path, slot) in slots.clone().filter(|(_, slot)| slot.plain().is_some()) {
            if let Some((key, tensor)) = prefix.key(path, base).map(|key| (key, &base.tensors[key]))
                && !slot.is_from(base, tensor)?
            {
                differing.push(match slot.plain() {
                    Some((_, shape)) if shape == tensor.info.shape => {
                        format!("{key} has other values")
                    }
                    _ => format!("{key} is {:?}, and was {}", tensor.info.shape, slot.0),
                });
            }
        }
        fitting.extend((differing.len() == before).then_some(prefix));
    }
    let folder = base.folder.display();
    match fitting[..] {
        [first, ..] if fitting.len() == 1 || first == Prefix::default() => Ok(first),
        [] => Err(Error::invalid(format!(
            "{folder} is not the model that the run began with, or the script changed the model \
             before it tracked it: {}",
            events::list(&differing)
        ))),
        _ => Err(Error::invalid(format!(
            "the tracked module could be any of several in {folder}: {}",
            events::list(&Vec::from_iter(
                fitting.iter().map(|p| format!("{}*", p.of_key))
            ))
        ))),
    }
}

pub(super) fn check(tracked: &Tracked, base: &Base, problems: &mut Problems) -> Result<Matched> {
    let mut matcher = Matcher {
        prefix: prefix_of(tracked, base)?,
        replaced: HashMap::new(),
        embeddings: tracked.origin.iter().flat_map(Origin::embeddings).collect(),
        tracked,
        base,
        problems,
    };
    let dtype = matcher.dtype();
    for (path, saved) in &tracked.saved {
        matcher.place(path, saved, dtype);
    }
    match &tracked.origin {
        Some(origin) => matcher.check_origin(origin)?,
        None => matcher.problems.doubt(
            "stepkeep 0.1.0 began this root, so the base cannot be checked, and what steps did \
             outside their modules is missing",
            [],
        ),
    }
    matcher.follow_ties_in_plain_modules()?;
    let replaced = matcher.replaced;
    Ok(Matched { replaced, dtype })
}

struct Matcher<'a> {
    tracked: &'a Tracked,
    base: &'a Base,
    prefix: Prefix<'a>,
    replaced: HashMap<String, String>,
    /// A config may leave the size of its vocabulary to the model's class.
    embeddings: Vec<&'a Slot>,
    problems: &'a mut Problems,
}

impl<'a> Matcher<'a> {
    fn key(&self, path: &str) -> Option<&'a str> {
        self.prefix.key(path, self.base)
    }

    fn slots(&self) -> impl Iterator<Item = (&'a String, &'a Slot)> + use<'a> {
        self.tracked.origin.iter().flat_map(|origin| &origin.slots)
    }

    fn slot(&self, path: &str) -> Option<&'a Slot> {
        self.tracked.origin.as_ref()?.slots.get(path)
    }

    /// Whether the run tracked all of the base's model, and so saw every tie.
    fn is_whole(&self) -> bool {
        let top = self.tracked.origin.as_ref().and_then(|o| o.classes.get(""));
        top.is_some_and(|class| self.base.config.is_architecture(class))
    }

    /// Whether it has a row for each token, as the tensors do that transformers ties.
    fn is_embedding(&self, path: &str) -> bool {
        let slot = self.slot(path);
        let saved = || Some(self.tracked.saved.get(path)?.info.shape.clone());
        let shape = (slot.and_then(Slot::plain).map(|(_, shape)| shape)).or_else(saved);
        shape.is_some_and(|shape| self.base.config.has_vocabulary(&shape))
            || slot.is_some_and(|slot| self.embeddings.iter().any(|known| known.is_like(slot)))
    }

    /// Whether two paths that began as one tensor still have one value.
    fn are_tied(&self, a: &str, b: &str) -> bool {
        let [a, b] = [a, b].map(|path| self.tracked.saved.get(path));
        let view = |saved: &'a Saved| (&saved.memory, saved.info.dtype, &saved.info.shape);
        a.map(view) == b.map(view)
    }

    /// That of most matrices, since a model may keep its norms in another.
    fn dtype(&self) -> Option<Dtype> {
        let mut layouts = Vec::from_iter(self.slots().filter_map(|(_, slot)| slot.plain()));
        if layouts.is_empty() {
            let saved = self.tracked.saved.values();
            layouts.extend(saved.map(|saved| (saved.info.dtype, saved.info.shape.clone())));
        }
        let mut counts = BTreeMap::<Dtype, usize>::new();
        for (dtype, shape) in layouts.into_iter().filter(|(dtype, _)| is_float(*dtype)) {
            *counts.entry(dtype).or_default() += usize::from(shape.len() > 1);
        }
        Some(counts.into_iter().max_by_key(|(_, count)| *count)?.0)
    }

    /// Gives a saved tensor its key, if a loader would read it there as the step left it.
    fn place(&mut self, path: &str, saved: &Saved, model_dtype: Option<Dtype>) {
        let (dtype, shape, config) = (saved.info.dtype, &saved.info.shape, &self.base.config);
        let Some(key) = self.key(path) else {
            // What the origin has is judged with all that it has.
            if self.slot(path).is_none() {
                self.problems.refuse(NEW, path);
            }
            return;
        };
        let stored = &self.base.tensors[key].info;
        let first_dtype = match self.slot(path).and_then(Slot::plain) {
            Some((first, _)) => first,
            None if is_float(dtype) && is_float(stored.dtype) => dtype,
            None => stored.dtype,
        };
        if (dtype, shape) != (first_dtype, &stored.shape) {
            self.problems.refuse(
                "steps changed shapes or dtypes, which a loader would reject or cast back",
                format!(
                    "{path} from {first_dtype} {:?} to {dtype} {shape:?}",
                    stored.shape
                ),
            );
        } else if self.slot(path).is_none() {
            self.check_dtype(path, dtype, model_dtype);
        }
        if config.may_tie && self.tracked.untied.iter().any(|untied| untied == path) {
            self.problems.refuse(UNTIED, path);
        } else if config.may_tie && self.is_embedding(path) {
            self.check_embedding(path);
        }
        self.replaced.insert(key.into(), path.into());
    }

    fn check_dtype(&mut self, path: &str, dtype: Dtype, model_dtype: Option<Dtype>) {
        if is_float(dtype) && Some(dtype) != model_dtype {
            let why = "these have another dtype than most of the model, and a loader casts them \
                       unless the model's class says not to";
            self.problems.doubt(why, [format!("{path} ({dtype})")]);
        }
    }

    /// A loader may tie it to any tensor that began with its values, also one that the base has.
    fn check_embedding(&mut self, path: &str) {
        let Some(slot) = self.slot(path).filter(|_| self.is_whole()) else {
            let why = "the config ties embeddings, and the run did not track the whole model, so \
                       it cannot tell whether these are still tied";
            return self.problems.refuse(why, path);
        };
        let mut twins =
            (self.slots()).filter(|(p, other)| other.is_like(slot) && self.key(p).is_some());
        if twins.any(|(twin, _)| !self.are_tied(path, twin)) {
            self.problems.refuse(UNTIED, path);
        }
    }

    /// Checks that the base accounts for all of the first model.
    fn check_origin(&mut self, origin: &'a Origin) -> Result<()> {
        let with_key = |(path, _): (&'a String, _)| Some((self.key(path)?, &**path));
        let paths: HashMap<_, _> = self.slots().filter_map(with_key).collect();
        let (mut by_value, mut renamed) = (ByValue::default(), HashSet::new());
        let model_dtype = self.dtype();
        for (path, slot) in &origin.slots {
            if let Some((dtype, _)) = slot.plain() {
                self.check_dtype(path, dtype, model_dtype);
            }
            if slot.is_meta() {
                let why = "these had no data when the run began, so the base's cannot be checked";
                self.problems.doubt(why, [path.clone()]);
                if self.key(path).is_none() && self.tracked.saved.contains_key(path) {
                    self.problems.refuse(NEW, path);
                }
            } else if slot.plain().is_none() {
                let why = "the run began with tensor subclasses, DTensors or extra state";
                self.problems.refuse(why, format!("{path} ({})", slot.0));
            } else if self.key(path).is_none() {
                let keys = by_value.keys_like(slot, self.base)?;
                let twins = Vec::from_iter(keys.iter().filter_map(|key| paths.get(key)));
                if twins.len() < keys.len() && !self.tracked.saved.contains_key(path) {
                    renamed.extend(keys);
                } else if twins.len() < keys.len() || twins.is_empty() || !self.is_embedding(path) {
                    self.problems.refuse(RENAMED, path);
                } else if !twins.iter().all(|twin| self.are_tied(path, twin)) {
                    self.problems.refuse(UNTIED, path);
                }
            }
        }
        let is_foreign = |class: &str| {
            !["torch.", "transformers", "timm."]
                .iter()
                .any(|p| class.starts_with(p))
        };
        if origin
            .classes
            .get("")
            .is_some_and(|top| top.starts_with("transformers"))
        {
            for (path, class) in origin.classes.iter().filter(|(_, class)| is_foreign(class)) {
                let why = "the run began with modules that a loader may not make";
                self.problems.doubt(why, [format!("{path} ({class})")]);
            }
        }
        for key in self
            .base
            .tensors
            .keys()
            .filter(|_| self.is_whole())
            .collect::<Vec<_>>()
        {
            let module = key.rsplit_once('.').map_or("", |(module, _)| module);
            if !(origin
                .classes
                .contains_key(&format!("{}{module}", self.prefix.of_path))
                || paths.contains_key(&**key)
                || renamed.contains(&**key))
            {
                let why = "these tensors belong to modules that the tracked model lacked, so they are \
                     copied from the base";
                self.problems.doubt(why, [key.clone()]);
            }
        }
        Ok(())
    }

    /// The first release stored one object that a module has under two names only under the first.
    /// The other is in the base, with the same first values.
    fn follow_ties_in_plain_modules(&mut self) -> Result<()> {
        let (tracked, base) = (self.tracked, self.base);
        let window = |key: &str| {
            let tensor = &base.tensors[key];
            let elements = Elements::open(base, tensor, tensor.info.dtype)?;
            Ok::<_, Error>((
                &tensor.info.shape,
                elements.map(|e| e.window()).transpose()?,
            ))
        };
        for key in base.tensors.keys() {
            let Some(rest) = key.strip_prefix(self.prefix.of_key) else {
                continue;
            };
            let path = format!("{}{rest}", self.prefix.of_path);
            let is_unknown = tracked.origin.is_some() && self.slot(&path).is_none();
            if is_unknown || tracked.saved.contains_key(&path) {
                continue;
            }
            let Some(module) = tracked.plain_modules.iter().find(|m| is_within(&path, m)) else {
                continue;
            };
            let mut twins = Vec::new();
            for other in tracked
                .saved
                .keys()
                .filter(|other| is_within(other, module))
            {
                if self.key(other).map(window).transpose()? == Some(window(key)?) {
                    twins.push(other);
                }
            }
            match twins[..] {
                [] => {}
                [twin] => drop(self.replaced.insert(key.clone(), twin.clone())),
                _ => self
                    .problems
                    .refuse("the root does not say what these are tied to", path),
            }
        }
        Ok(())
    }
}

/// Finds the tensors of a base by their values: for each layout, the keys by their windows.
#[derive(Default)]
struct ByValue<'a>(HashMap<&'a str, HashMap<u64, Vec<&'a str>>>);

impl<'a> ByValue<'a> {
    fn keys_like(&mut self, slot: &'a Slot, base: &'a Base) -> Result<Vec<&'a str>> {
        if let (false, Some((dtype, shape))) = (self.0.contains_key(&*slot.0), slot.plain()) {
            let windows = self.0.entry(&slot.0).or_default();
            for (key, tensor) in base.tensors.iter().filter(|(_, t)| t.info.shape == shape) {
                if let Some(elements) = Elements::open(base, tensor, dtype)? {
                    windows.entry(elements.window()?).or_default().push(key);
                }
            }
        }
        let alike = self
            .0
            .get(&*slot.0)
            .and_then(|keys| keys.get(&slot.window()));
        let mut keys = Vec::new();
        for key in alike.into_iter().flatten() {
            keys.extend(slot.is_from(base, &base.tensors[*key])?.then_some(*key));
        }
        Ok(keys)
    }
}
