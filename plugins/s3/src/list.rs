//! Lists the objects whose names start with any text, a page at a time.

use std::sync::Arc;

use object_store::ObjectMeta;
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use tutti_sdk::{Entry, Result};

use crate::client::{Client, Object};
use crate::fault::Fault;
use crate::name;

/// More than a page of 1,000 of the longest keys takes.
const PAGE_BYTES_MAX: usize = 2 << 20;

pub(crate) fn list(client: &Arc<Client>, prefix: &str) -> Result<Vec<Entry>> {
    let (bucket_name, prefix) = name::split(&client.config, prefix)?;
    let bucket = client.bucket(bucket_name)?;
    let objects = client.block_on(async {
        without_folders(client, &bucket, all_pages(client, &bucket, &prefix).await?).await
    });
    let entry = |object: ObjectMeta| {
        let name = name::join(&client.config, bucket_name, object.location.as_ref());
        Entry::new(name, object.size).with_modified(object.last_modified.into())
    };
    Ok(objects.map_err(|fault| fault.into_error(&client.server))?.into_iter().map(entry).collect())
}

async fn all_pages(
    client: &Client,
    bucket: &AmazonS3,
    prefix: &str,
) -> Result<Vec<ObjectMeta>, Fault> {
    let (mut objects, mut page_token) = (Vec::new(), None);
    loop {
        let options = PaginatedListOptions { page_token: page_token.clone(), ..Default::default() };
        let request = async { Ok(bucket.list_paginated(Some(prefix), options).await?) };
        let page = client.request(bucket, client.allowance(PAGE_BYTES_MAX, 1), request).await?;
        let matches = |object: &ObjectMeta| object.location.as_ref().starts_with(prefix);
        objects.extend(page.result.objects.into_iter().filter(matches));
        match page.page_token.filter(|token| !token.is_empty()) {
            None => return Ok(objects),
            next if next == page_token => return Err(Fault::BadReply),
            next => page_token = next,
        }
    }
}

/// Consoles mark a folder with an empty object whose key ends with `/`, and `object_store` drops that
/// slash. So an empty object that has the name of a folder is listed only if it really exists.
async fn without_folders(
    client: &Arc<Client>,
    bucket: &AmazonS3,
    mut objects: Vec<ObjectMeta>,
) -> Result<Vec<ObjectMeta>, Fault> {
    objects
        .sort_unstable_by(|a, b| (a.location.as_ref(), b.size).cmp(&(b.location.as_ref(), a.size)));
    objects.dedup_by(|a, b| a.location == b.location);
    let mut is_object = vec![true; objects.len()];
    for (index, object) in objects.iter().enumerate().filter(|(_, object)| object.size == 0) {
        let folder = format!("{}/", object.location);
        let next = objects.partition_point(|other| other.location.as_ref() < folder.as_str());
        if objects.get(next).is_some_and(|other| other.location.as_ref().starts_with(&folder)) {
            let object = Object {
                client: client.clone(),
                bucket: bucket.clone(),
                key: object.location.clone(),
            };
            is_object[index] = object.head().await?.is_some();
        }
    }
    Ok(objects
        .into_iter()
        .zip(is_object)
        .filter_map(|(object, keep)| keep.then_some(object))
        .collect())
}
