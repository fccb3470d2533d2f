//! The path that a person gives as a root, which may be a URL or a mirror by mistake.

use std::path::Path;

use crate::mirror::is_mirror;
use crate::paths::UserPath;
use crate::store::{Root, has_generations, member_roots};
use crate::sys::env::Env;

pub(crate) fn parse(path: &Path) -> UserPath {
    let advice = "give a folder as the root, and a bucket as its mirror \
                      (in Python, mirror=\"s3://bucket/prefix\")";
    let mut given = UserPath::new(path, holds_checkpoint, advice);
    // A run would start at 0 in it, beside all its steps.
    if is_mirror(&given.path) && !holds_checkpoint(&given.path) {
        given.refusal = Some(format!(
            "{} is a mirror, not a root; give it as the mirror of a new root, or `stepkeep pull` it",
            given.path.display()
        ));
    }
    given
}

/// One that cannot be read counts, so that its damage is reported and no run starts afresh.
fn holds_checkpoint(path: &Path) -> bool {
    let members = || member_roots(&Root::new(path, Env::real())?);
    let holds = |root: &Root| has_generations(root).unwrap_or(true);
    path.is_dir() && members().map_or(true, |roots| roots.iter().any(holds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_reads_as_a_url_is_refused() {
        let is_refused = |text: &str| parse(text.as_ref()).check().is_err();
        for url in ["s3://b/j", "s3:/b/j", "GS:/b", "my+store://b", "file:///j"] {
            assert!(is_refused(url), "{url}");
        }
        for path in ["run:/1", "./s3:/b", "a/s3://b", "12://b", "s3", "s3:b"] {
            assert!(!is_refused(path), "{path}");
        }
    }

    #[test]
    fn refusal_leaves_credentials_out() {
        let given = parse("s3://key:secret@bucket".as_ref());
        let message = given.check().unwrap_err().to_string();
        assert!(message.contains("mirror=") && !message.contains("secret"));
    }

    #[test]
    fn tilde_is_a_home_only_at_the_start_and_for_a_known_user() {
        let meant = |text: &str| parse(text.as_ref());
        let here = std::env::current_dir().unwrap();
        assert_eq!(meant("~/x").path, std::env::home_dir().unwrap().join("x"));
        assert!(meant("~root/x").path.ends_with("root/x"));
        assert_eq!(meant("./~/x").path, here.join("~/x"));
        let unknown = meant("~no-such-user/x");
        assert_eq!(unknown.path, here.join("~no-such-user/x"));
        assert!(unknown.warning.is_some());
    }
}
