from jax_ext.examples.splat import main

if __name__ == "__main__":
    main()
