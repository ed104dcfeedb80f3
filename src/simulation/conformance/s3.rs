//! The modelled bucket against a real S3 server.

use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, Result};

use super::{SEEDS, assert_same, quiet_world, unique, variable};
use crate::simulation::fault::Fault;
use crate::simulation::store::{BucketClient, ModelBucket};

const FOLDERS: [&str; 3] = ["index", "index-old", "packs"];

async fn script(store: &dyn ObjectStore, root: &str, seed: u64) -> Vec<String> {
    let (mut dice, mut answers) = (fastrand::Rng::with_seed(seed), Vec::new());
    let show = |objects: Vec<ObjectMeta>| {
        objects.iter().map(|object| format!("{} {}, ", object.location, object.size)).collect::<String>()
    };
    for _ in 0..120 {
        let folder = Path::from(format!("{root}/{}", dice.choice(FOLDERS).unwrap()));
        let path = folder.clone().join(format!("{}.json", dice.u8(7..13)));
        let bytes: Vec<_> = (0..dice.usize(8..30)).map(|_| dice.u8(..)).collect();
        let range = dice.u64(0..4)..dice.u64(4..40);
        let (verb, answer): (_, Result<String>) = match dice.u8(0..10) {
            0 => ("put", store.put(&path, bytes.into()).await.map(|_| String::new())),
            1..=3 => {
                ("create", store.put_opts(&path, bytes.into(), PutMode::Create.into()).await.map(|_| String::new()))
            }
            4 => ("get", async { store.get(&path).await?.bytes().await }.await.map(hex::encode)),
            5 => ("get range", store.get_range(&path, range).await.map(hex::encode)),
            6 => ("head", store.head(&path).await.map(|object| show(vec![object]))),
            7 => ("delete", store.delete(&path).await.map(|()| String::new())),
            8 => ("list", store.list(Some(&folder)).try_collect().await.map(show)),
            _ => ("list after", store.list_with_offset(Some(&folder), &path).try_collect().await.map(show)),
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(Error::NotFound { .. }) => "not found".to_owned(),
            Err(Error::AlreadyExists { .. }) => "exists".to_owned(),
            Err(error) => panic!("{verb} {path}: {error}"),
        };
        answers.push(format!("{verb} {path}: {answer}"));
    }
    answers
}

#[tokio::test]
async fn the_modelled_bucket_answers_as_real_s3_does() {
    variable("S3_PID"); // without it, the other variables may be someone's real account
    let real = AmazonS3Builder::from_env().with_bucket_name(variable("S3_BUCKET")).build().unwrap();
    let (world, process) = quiet_world();
    world.enable([Fault::PagedListing].into());
    let model = BucketClient { world, bucket: ModelBucket::default(), process, may_delete: true };
    for seed in 0..SEEDS {
        let root = unique("bucket");
        assert_same(seed, &script(&real, &root, seed).await, &script(&model, &root, seed).await);
    }
}
