//! The library's source, stage and sink, used as another program would.

use ktape::cassette::Store;
use ktape::kafka::{Cluster, Settings};
use ktape::pipeline::{Creation, Destination, Job, Location, Sink, Source, Timestamps, Window};

use crate::support::*;

#[path = "../../examples/copy_topic.rs"]
#[expect(dead_code, reason = "its `main` only reads the arguments")]
mod example;

#[tokio::test(flavor = "multi_thread")]
async fn the_example_copies_a_topic_exactly() {
    let kafka = kafka();
    for source in ["transactions", "compacted"].map(|case| kafka.awkward(case)) {
        let (records, target) = (kafka.dump(&source), kafka.topic("copy", 3, &[]));
        let outcome = example::copy_topic(&kafka.bootstrap, &source, &target).await.unwrap();
        assert_eq!(outcome.records, records.len() as u64);
        assert_same(&kafka.dump(&target), &records);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_is_refused_where_retention_would_delete_it() {
    let kafka = kafka();
    let (source, target) = (kafka.awkward("transactions"), kafka.topic("copy", 3, &["retention.ms=60000"]));
    let error = example::copy_topic(&kafka.bootstrap, &source, &target).await.unwrap_err();
    assert!(error.to_string().contains("retention.ms"), "{error}");
    assert_eq!(kafka.written(&target), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stage_changes_what_goes_from_a_topic_to_a_cassette() {
    let (kafka, cassette, job) = (kafka(), Cassette::blank(), Job::default());
    let topic = kafka.awkward("transactions");
    let cluster = Cluster::connect(Settings::new(vec![kafka.bootstrap.clone()])).await.unwrap();
    let source = Source::open(&Location::Topic(cluster, topic.clone()), &Window::default(), false, &job).await.unwrap();
    let destination = Destination::Cassette(Store::at(cassette.to_string()).unwrap(), Creation::default());
    let mut sink = Sink::open(&destination, Timestamps::Original, &job).await.unwrap();
    let copied = sink.copy(source, |mut chunk| {
        chunk.batches.retain(|_| chunk.partition.index != 1);
        Ok(chunk)
    });
    copied.await.unwrap();
    sink.close().await.unwrap();
    let expected: Vec<_> = kafka.dump(&topic).into_iter().filter(|record| record.partition != 1).collect();
    assert_same(&cassette.records(""), &expected);
}
