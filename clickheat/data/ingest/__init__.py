"""Read exported files and data frames into one `Events` table."""
