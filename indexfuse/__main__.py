from indexfuse.tools.cli import main

raise SystemExit(main())
