//! Runs one backup or restore of kafka-backup. The only argument is its configuration, as JSON.

use kafka_backup_core::backup::BackupEngine;
use kafka_backup_core::config::{Config, Mode};
use kafka_backup_core::restore::RestoreEngine;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config: Config = serde_json::from_str(&std::env::args().nth(1).ok_or("usage: peer CONFIG_JSON")?)?;
    match config.mode {
        Mode::Backup => BackupEngine::new(config).await?.run().await?,
        Mode::Restore => drop(RestoreEngine::new(config)?.run().await?),
    }
    Ok(())
}
