from indexfuse.plugin.cli import main

raise SystemExit(main())
