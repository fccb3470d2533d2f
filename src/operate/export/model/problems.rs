//! What stands against an export, gathered so that one message names all of it.

use indexmap::IndexMap;

use crate::{Error, Result, events};

/// The way out for a model that no folder of plain tensors can express.
pub(super) const SAVE_IT_YOURSELF: &str = "run the job's script again, which redoes no finished \
                                           step, and save the model from there";

/// The names that each sentence is about.
type Findings = IndexMap<&'static str, Vec<String>>;

#[derive(Default)]
pub(super) struct Problems {
    refusals: Findings,
    caveats: Findings,
}

impl Problems {
    /// Notes something that would make the exported model another than the run's.
    pub(super) fn refuse(&mut self, why: &'static str, name: impl Into<String>) {
        self.refusals.entry(why).or_default().push(name.into());
    }

    /// Notes something that may, where the root cannot tell.
    pub(super) fn doubt(&mut self, why: &'static str, names: impl IntoIterator<Item = String>) {
        self.caveats.entry(why).or_default().extend(names);
    }

    pub(super) fn into_caveats(self) -> Result<Vec<String>> {
        let sentences = |findings: Findings| {
            let sentence = |(why, names): (&str, Vec<String>)| match names.is_empty() {
                true => why.into(),
                false => format!("{why}: {}", events::list(&names)),
            };
            Vec::from_iter(findings.into_iter().map(sentence))
        };
        if self.refusals.is_empty() {
            return Ok(sentences(self.caveats));
        }
        Err(Error::invalid(format!(
            "from_pretrained would not load this run's model, so nothing was written\n  {}\nTo get \
             the model all the same, {SAVE_IT_YOURSELF}",
            sentences(self.refusals).join("\n  ")
        )))
    }
}
