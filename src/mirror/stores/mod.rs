//! The real places of a mirror: S3, Google Cloud Storage, Azure and a folder.
//!
//! One [`Adapter`](adapter::Adapter) over `object_store` runs every request, and the async runtime
//! stays inside it. A cloud only adds how its client is set up. A folder adds the writes that
//! `object_store` has no local form of.

mod adapter;
mod aws;
mod aws_cli;
mod aws_profile;
mod azure;
mod cloud;
mod failure;
mod folder;
mod google;
mod http;
mod variables;
mod versioned_file;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use self::cloud::Cloud;
use self::folder::Folder;
use self::variables::Variables;
use super::address::{Address, Scheme};
use super::bucket::Bucket;
use crate::{Error, Result};

/// It sends nothing yet. Calls fail once `abort` is set.
pub(super) fn connect(
    address: &Address,
    abort: Option<Arc<AtomicBool>>,
) -> Result<Arc<dyn Bucket>> {
    let (variables, bucket) = (Variables::new(std::env::vars_os()), &address.bucket);
    let client = match address.scheme {
        Scheme::File => return Ok(Arc::new(Folder::new(abort)?)),
        Scheme::S3 => aws::client(&variables, bucket),
        Scheme::Google => google::client(&variables, bucket),
        Scheme::Azure => azure::client(&variables, bucket),
    };
    let refused = |why| Error::invalid(format!("cannot use the mirror {address}: {why}"));
    let cloud = Cloud::new(address.scheme, client.map_err(refused)?, abort)?;
    Ok(Arc::new(cloud))
}
