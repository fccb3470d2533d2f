//! A valid mirror with its head or its table replaced, and the digests above that made to fit.

use std::sync::{Arc, LazyLock};

use serde_json::{Value as Json, json};

use super::forge::seal;
use super::subject::{DONE, config, do_one_step};
use crate::mirror::memory::{Fate, Keys, Server};
use crate::mirror::{Mirror, Store};
use crate::{Digest, Result};

const URL: &str = "s3://bucket/run";
const HEAD: &str = "run/HEAD";

#[derive(Clone)]
pub(super) struct ForgedMirror(Keys);

/// Resumes from the mirror on a new machine, and uploads one more step. Returns the step's index.
fn step_from(server: &Server) -> Result<usize> {
    let (mut config, bucket) = (config().mirror(URL), server.client(|_, _| Fate::Done));
    config.connector.0 = Arc::new(move |address, _| Ok(Store::new(address, bucket.clone())));
    do_one_step(config)
}

fn name(key: &Json) -> String {
    let digest = key["digest"].as_str().unwrap();
    format!("run/{}-{}/{digest}", key["epoch"], key["sequence"])
}

impl ForgedMirror {
    pub(super) fn valid() -> Self {
        static VALID: LazyLock<Keys> = LazyLock::new(|| {
            let server = Server::default();
            (0..DONE).for_each(|index| assert_eq!(step_from(&server).unwrap(), index));
            server.state().keys.clone()
        });
        Self(VALID.clone())
    }

    pub(super) fn head(&self) -> &[u8] {
        &self.0[HEAD]
    }

    pub(super) fn head_body(&self) -> Vec<u8> {
        self.listing().to_string().into()
    }

    pub(super) fn table(&self) -> &[u8] {
        &self.0[&name(&self.listing()["table"][0])]
    }

    pub(super) fn with_head(mut self, file: Vec<u8>) -> Self {
        self.0.insert(HEAD.into(), file.into());
        self
    }

    pub(super) fn with_table(mut self, table: &[u8]) -> Self {
        let mut listing = self.listing();
        listing["table"][0]["digest"] = json!(Digest::of(table));
        listing["table"][1] = json!(table.len());
        (self.0).insert(name(&listing["table"][0]), table.to_vec().into());
        self.with_head(seal(listing.to_string().as_bytes()))
    }

    /// How many generations the mirror lists, if its head and its table can be read.
    pub(super) fn generations(&self) -> Result<usize> {
        let bucket = Server::holding(self.0.clone()).client(|_, _| Fate::Done);
        let mut mirror = Mirror::open(Store::new(URL.parse()?, bucket))?;
        mirror.look(&mut |_, _| Ok(()))?;
        Ok(mirror.generations().len())
    }

    /// Whether the newest generation was resumed. A refusal must leave every object as it was. A
    /// mirror that resumes must take the next step, and give it to the next machine.
    pub(super) fn resumes(self) -> bool {
        let server = Server::holding(self.0.clone());
        match step_from(&server) {
            Err(error) => {
                // Reserving the mirror and giving it back may spell the head differently.
                let mut after = server.state().keys.clone();
                after.insert(HEAD.into(), self.0[HEAD].clone());
                assert!(after == self.0, "changed, and refused: {error}");
                false
            }
            Ok(index) => {
                let was_empty = self.generations().unwrap() == 0;
                assert_eq!(index == 0, was_empty, "damage led to a fresh start");
                assert_eq!(step_from(&server).unwrap(), index + 1);
                index == DONE
            }
        }
    }

    fn listing(&self) -> Json {
        serde_json::from_slice::<Json>(self.head()).unwrap()["stepkeep"].take()
    }
}
