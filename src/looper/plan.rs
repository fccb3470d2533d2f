//! The fixed list of steps.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use crate::{Error, Result, limits};

/// One unit of work, such as a layer. It is cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Step {
    kind: Arc<str>,
    index: usize,
    name: Arc<str>,
}

impl Step {
    /// A step of some `kind` (`"layer"`), with its `index` among that kind and a `name`.
    pub fn new(kind: &str, index: usize, name: &str) -> Self {
        Self {
            kind: kind.into(),
            index,
            name: name.into(),
        }
    }

    /// What sort of work this is.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The step's number among its kind.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The step's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.escape_debug(), self.index)?;
        match *self.name == self.index.to_string() {
            true => Ok(()),
            false => write!(f, " {:?}", self.name),
        }
    }
}

/// The steps of a job, in order. A cursor counts how many of them are finished.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    steps: Arc<[Step]>,
}

impl Plan {
    /// A plan of these steps. No two may be equal.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if a step comes twice, or the plan or a name is above its
    /// [limit](limits).
    pub fn new(steps: impl IntoIterator<Item = Step>) -> Result<Self> {
        let steps: Arc<[Step]> = steps.into_iter().take(limits::STEPS + 1).collect();
        if steps.len() > limits::STEPS {
            let limit = limits::STEPS;
            return Err(Error::invalid(format!(
                "the plan is above the limit of {limit} steps"
            )));
        }
        let mut seen = HashSet::with_capacity(steps.len());
        for step in steps.iter() {
            limits::check_name("the kind of a step", &step.kind)?;
            limits::check_name("the name of a step", &step.name)?;
            if !seen.insert(step) {
                return Err(Error::invalid(format!(
                    "the plan has {step} twice; give each step a name of its own"
                )));
            }
        }
        Ok(Self { steps })
    }

    /// One step of `kind` for each name, indexed from 0.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the plan, `kind` or a name is above its [limit](limits).
    pub fn named(kind: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let kind = Arc::<str>::from(kind);
        Self::new(names.into_iter().enumerate().map(|(index, name)| Step {
            kind: kind.clone(),
            index,
            name: name.as_ref().into(),
        }))
    }

    /// `count` steps of `kind`, each named by its index.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `count` or `kind` is above its [limit](limits).
    pub fn numbered(kind: &str, count: usize) -> Result<Self> {
        Self::named(kind, (0..count).map(|index| index.to_string()))
    }

    /// The steps, in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The number of steps.
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Whether there is no step.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Refuses any `step` but the one that is due after `cursor` finished ones.
    pub(crate) fn check_next(&self, cursor: usize, step: &Step) -> Result<()> {
        let why = match self.steps.get(cursor) {
            Some(next) if next == step => return Ok(()),
            Some(next) => format!("the next step is {next}"),
            None => "every step is finished".to_owned(),
        };
        Err(Error::invalid(format!(
            "a boundary came for {step}, but {why}; steps cannot be skipped or repeated"
        )))
    }
}
