"""What every part of the driver uses: settings, progress, the log, and hiding secrets."""
