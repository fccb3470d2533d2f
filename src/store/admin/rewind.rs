//! Making another generation the head, with no commit.

use crate::Result;
use crate::store::format::current::{Current, Rewound};
use crate::store::gc::catalog::Catalog;
use crate::store::ranks::no_root;
use crate::store::read::verify::Verified;
use crate::store::write::leased_root::LeasedRoot;

/// A verified head for a root, and the generations to list with it. Nothing has changed yet.
#[must_use]
pub(crate) struct NewHead(Catalog);

impl NewHead {
    /// The retained generation at `cursor`, without the later ones.
    pub(crate) fn by_rewind(leased: &LeasedRoot, cursor: u64) -> Result<Self> {
        let mut listing = leased.found.clone();
        listing.generations.retain(|listed| listed.cursor <= cursor);
        note_rewind(&mut listing, cursor);
        Self::verify(leased, listing)
    }

    /// The first generation of `listing`.
    pub(super) fn verify(leased: &LeasedRoot, mut listing: Current) -> Result<Self> {
        let first = listing
            .generations
            .first()
            .ok_or_else(|| no_root(&leased.root))?;
        let head = leased.explain(leased.verifier().verify(*first))?;
        listing.timeline = listing.timeline.saturating_add(1);
        // Now, so that its warnings of damaged older generations come before any confirmation.
        let catalog = Catalog::count(&leased.root, listing, Some(&head));
        Ok(Self(catalog.without_passed_over()))
    }

    /// Publishes it on a new timeline, and collects the rest.
    pub(crate) fn publish(self, leased: &LeasedRoot) -> Result<()> {
        self.0.publish(leased).map(drop)
    }
}

/// Publishes `listing` on its own timeline, as a resume from `head` would.
pub(crate) fn republish(leased: &LeasedRoot, listing: Current, head: &Verified) -> Result<()> {
    let catalog = Catalog::count(&leased.root, listing, Some(head));
    catalog.publish(leased).map(drop)
}

/// Records that the next timeline goes on from the cursor `to`.
pub(super) fn note_rewind(listing: &mut Current, to: u64) {
    let timeline = listing.timeline.saturating_add(1);
    listing.rewinds.push(Rewound { timeline, to });
    // Never emptied, or the ranks could start at 0.
    (listing.agreed.iter_mut()).for_each(|cursor| *cursor = to.min(*cursor));
    listing.agreed.dedup();
}
