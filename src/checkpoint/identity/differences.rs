//! Where a stored job and this one differ, path by path.

use std::collections::BTreeMap;

use super::{Identity, key_text};
use crate::looper::Plan;
use crate::state::Value;
use crate::{Difference, Error, Result};

/// The most characters of one value that a message shows.
const SHOWN: usize = 200;

/// The differences between two identities, split by whether `allow_changes` covers them.
#[derive(Default)]
pub(crate) struct Comparison {
    pub(crate) refused: Vec<Difference>,
    pub(crate) allowed: Vec<Difference>,
}

pub(crate) fn compare(stored: &Identity, current: &Identity, allow: &[String]) -> Comparison {
    let mut comparison = Comparison::default();
    let sides = [stored, current].map(|identity| Some(identity.as_value()));
    walk(sides, &mut Vec::new(), &mut |path, sides| {
        let [stored, current] = shorten(sides.map(|side| side.map(render)));
        let difference = Difference::new(path.join("."), stored, current);
        match allow.iter().any(|pattern| covers(pattern, path)) {
            true => comparison.allowed.push(difference),
            false => comparison.refused.push(difference),
        }
    });
    comparison
}

pub(crate) fn compare_plans(stored: &Plan, current: &Plan) -> Vec<Difference> {
    let mut differences = Vec::new();
    let mut push = |path: &str, stored: &dyn ToString, current: &dyn ToString| {
        let [stored, current] = [stored, current].map(|side| Some(side.to_string()));
        differences.push(Difference::new(format!("plan.{path}"), stored, current));
    };
    if stored.len() != current.len() {
        push("steps", &stored.len(), &current.len());
    }
    let pairs = stored.steps().iter().zip(current.steps()).enumerate();
    for (position, (stored, current)) in pairs.filter(|(_, (a, b))| a != b) {
        push(&position.to_string(), stored, current);
    }
    differences
}

type Sides<'a> = [Option<&'a Value>; 2];

/// Calls `found` for each deepest path at which the sides differ.
fn walk(sides: Sides, path: &mut Vec<String>, found: &mut impl FnMut(&[String], Sides)) {
    let children: Vec<(String, Sides)> = match sides {
        [Some(Value::Map(a)), Some(Value::Map(b))] => {
            let mut keys = BTreeMap::<_, Sides>::new();
            for (key, value) in b.iter() {
                keys.insert(key_text(key), [None, Some(value)]);
            }
            for (key, value) in a.iter() {
                let key = key_text(key);
                let respelled = other_spelling(&key).filter(|&other| {
                    !keys.contains_key(&key) && a.get(other).is_none() && keys.contains_key(other)
                });
                keys.entry(respelled.map_or(key, Into::into)).or_default()[0] = Some(value);
            }
            keys.into_iter().collect()
        }
        [Some(Value::List(a)), Some(Value::List(b))] => (0..a.len().max(b.len()))
            .map(|i| (i.to_string(), [a.get(i), b.get(i)]))
            .collect(),
        // Text keeps neither the sign nor the payload of a NaN.
        [Some(Value::Float(a)), Some(Value::Float(b))] if a.is_nan() && b.is_nan() => return,
        [a, b] if a == b => return,
        _ => return found(path, sides),
    };
    for (segment, sides) in children {
        path.push(segment);
        walk(sides, path, found);
        path.pop();
    }
}

/// JSON turns a key that is no text into text, and spells these otherwise than Python does.
fn other_spelling(key: &str) -> Option<&'static str> {
    let spellings = [
        ("None", "null"),
        ("True", "true"),
        ("False", "false"),
        ("nan", "NaN"),
        ("inf", "Infinity"),
        ("-inf", "-Infinity"),
    ];
    let mut both_ways = spellings.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
    both_ways.find_map(|(a, b)| (a == key).then_some(b))
}

pub(crate) fn check_pattern(pattern: &str) -> Result<()> {
    let valid = |segment: &str| segment == "*" || !(segment.is_empty() || segment.contains('*'));
    match pattern.split('.').all(valid) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "allow_changes or per_rank has {pattern:?}, which is no path of the identity; use a \
             path like `runtime.torch`, with `*` for a whole segment"
        ))),
    }
}

/// Whether `pattern` names `path` or something above it. A key may itself hold dots.
fn covers(pattern: &str, path: &[String]) -> bool {
    let Some((segment, below)) = path.split_first() else {
        return false;
    };
    let rest = pattern
        .strip_prefix('*')
        .or(pattern.strip_prefix(segment.as_str()));
    rest.is_some_and(|rest| {
        rest.is_empty()
            || rest
                .strip_prefix('.')
                .is_some_and(|rest| covers(rest, below))
    })
}

pub(crate) fn render(value: &Value) -> String {
    let join = |items: Vec<String>| items.join(", ");
    match value {
        Value::Null => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(int) => int.to_string(),
        Value::Float(float) => format!("{float:?}"),
        Value::Str(text) => format!("{text:?}"),
        Value::List(items) => format!("[{}]", join(items.iter().map(render).collect())),
        Value::Map(map) => {
            let entry = |(key, value)| format!("{:?}: {}", key_text(key), render(value));
            format!("{{{}}}", join(map.iter().map(entry).collect()))
        }
        other => format!("{other:?}"),
    }
}

/// Cuts long values down to the stretch where they begin to differ.
fn shorten(sides: [Option<String>; 2]) -> [Option<String>; 2] {
    let common = match &sides {
        [Some(a), Some(b)] => a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count(),
        _ => 0,
    };
    let skip = if common < SHOWN {
        0
    } else {
        common - SHOWN / 4
    };
    let cut = |text: String| {
        let mut chars = text.chars().skip(skip);
        let shown: String = chars.by_ref().take(SHOWN).collect();
        let [before, after] = [skip > 0, chars.next().is_some()].map(|c| if c { "…" } else { "" });
        format!("{before}{shown}{after}")
    };
    sides.map(|side| side.map(cut))
}
