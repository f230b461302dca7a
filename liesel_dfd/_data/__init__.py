"""From users' tables to codes and design matrices."""
